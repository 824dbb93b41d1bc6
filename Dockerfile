# An image in which a Flyte cluster can run the examples. The base needs Python 3.12 to 3.14 with `venv`.
ARG BASE_IMAGE=python:3.14-slim
FROM ${BASE_IMAGE}

ENV PATH=/opt/venv/bin:$PATH PYTHONPATH=/app PYTHONUNBUFFERED=1 PIP_NO_CACHE_DIR=1 UV_NO_CACHE=1 UV_COMPILE_BYTECODE=1
ENV VIRTUAL_ENV=/opt/venv
RUN python3 -m venv /opt/venv && pip install uv

# The largest layer changes least. For a CPU image, pass "torch --index-url https://download.pytorch.org/whl/cpu".
ARG TORCH="torch==2.16.0"
RUN pip install ${TORCH}

# The dependencies, so that a change in the plugin's code does not install them again.
COPY setup.py pyproject.toml /plugin/
COPY flytekitplugins/pytorch/version.py /plugin/flytekitplugins/pytorch/
RUN touch /plugin/README.md && uv pip install --requirements /plugin/setup.py --extra examples

COPY flytekitplugins /plugin/flytekitplugins
RUN uv pip install --no-deps /plugin

# Fast registration unpacks code into the working directory, so the user owns it.
RUN useradd --create-home --uid 1000 flyte && install -d -o flyte /app
COPY --chown=flyte examples /app
WORKDIR /app
USER 1000
