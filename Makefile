PYTHON ?= python$(shell cat .python-version)
NEWEST_PYTHON ?= python3.15
VENV ?= .venv
BIN := $(VENV)/bin
TORCH ?= torch==2.16.0
FLYTEKIT ?= flytekit
# pip refuses flyteidl on Python 3.14, and spends minutes resolving flytekit's storage libraries.
INSTALL := $(BIN)/uv pip install --quiet --compile-bytecode --python $(BIN)/python
# Hundreds of processes import the same modules.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-unit test-core test-all test-gpu lint soak benchmark image-test azurite test-cluster test-without-flytekit

demo: $(VENV)/.demo
	$(BIN)/pyflyte run examples/digits.py digits

# Three workers on two cores, because many tests wait out a timeout.
test: $(VENV)/.dev
	$(BIN)/pytest -n 3 --dist worksteal -m "not thorough" $(ARGS)

test-unit: $(VENV)/.dev
	$(BIN)/pytest tests/unit $(ARGS)

# What depends on the versions of torch, flytekit and Python. Set VENV, PYTHON, TORCH and FLYTEKIT to try others.
test-core:
	$(MAKE) test ARGS="--ignore tests/integration/integrations --ignore tests/integration/test_examples.py $(ARGS)"

# Python 3.15 has Flyte 2 in flytekit's place. The tests that need flytekit skip.
test-without-flytekit:
	$(MAKE) test VENV=.venv-3.15 PYTHON=$(NEWEST_PYTHON) FLYTEKIT=

test-all: $(VENV)/.dev
	$(BIN)/pytest -n 2 --dist worksteal --real-processes $(ARGS)

# Several NCCL ranks share the first GPU, or those in CUDA_VISIBLE_DEVICES.
test-gpu: $(VENV)/.dev
	$(BIN)/python -c "import torch; assert torch.cuda.is_available(), 'This needs a GPU, and torch with CUDA.'"
	$(BIN)/pytest -n 4 --dist worksteal -m gpu $(ARGS)

# It starts executions on the cluster that the variables name, and evicts their pods. See CONTRIBUTING.md.
test-cluster: $(VENV)/.dev
	$(foreach name,VERSION CONFIG CONTEXT IMAGE STORE,$(if $(CLUSTER_$(name)),,$(error Set CLUSTER_$(name))))
	$(BIN)/pytest tests/cluster $(ARGS)

lint: $(VENV)/.dev
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

soak: $(VENV)/.dev
	$(BIN)/python tests/soak.py $(ARGS)

# The peers get an environment of their own, because they bring many packages.
benchmark:
	$(MAKE) VENV=.venv-benchmark .venv-benchmark/.peers
	.venv-benchmark/bin/python benchmarks/run.py $(ARGS)

image-test: $(VENV)/.dev
	PATH="$(abspath $(BIN)):$$PATH" tests/image.sh

# Azure's emulator needs Node.js. The tests on Azure skip without it.
azurite: $(VENV)/.base
	npm install --silent --no-audit --no-fund --prefix $(VENV)/azurite azurite
	ln -sf ../azurite/node_modules/.bin/azurite-blob $(BIN)/

$(VENV)/.base:
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --quiet uv
	touch $@

$(VENV)/.peers: $(VENV)/.dev benchmarks/requirements.txt
	$(INSTALL) $(TORCH) --requirements benchmarks/requirements.txt
	touch $@

$(VENV)/.demo: $(VENV)/.base setup.py
	$(INSTALL) $(TORCH) scikit-learn --editable .
	touch $@

$(VENV)/.dev: $(VENV)/.base setup.py requirements-dev.txt
	$(INSTALL) $(TORCH) $(FLYTEKIT) --requirements requirements-dev.txt --editable ".[flyte2]"
	touch $@
