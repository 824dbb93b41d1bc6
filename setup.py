import runpy
from pathlib import Path

from setuptools import find_namespace_packages, setup

FLYTE2 = "flyte>=2.17,<2.18"  # The front end uses private names, and the SDK changes fast.
LIGHTNING_CALLBACKS = ["flyte = flytekitplugins.pytorch.integrations.entry_point:create_lightning_callbacks"]

setup(
    name="flytekitplugins-pytorch",
    version=runpy.run_path(str(Path(__file__).parent / "flytekitplugins/pytorch/version.py"))["VERSION"],
    description="Run distributed PyTorch as a Flyte task: locally, in a plain pod, or as a PyTorchJob or a JobSet",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="Apache-2.0",
    packages=find_namespace_packages(include=["flytekitplugins", "flytekitplugins.*"], exclude=["*.__pycache__"]),
    package_data={"flytekitplugins.pytorch": ["py.typed", "report/templates/*"]},
    python_requires=">=3.12",
    install_requires=[
        # `pyflyte` does not start on 3.15, and pip installs flyteidl only up to 3.13.
        "flytekit>=1.16.22,<2; python_version < '3.15'",
        "flytekitplugins-kfpytorch>=1.16.0,<2; python_version < '3.15'",
        "flyteidl; python_version < '3.15'",
        f"{FLYTE2}; python_version >= '3.15'",
        "torch>=2.8,<3",
        "click",
        "cloudpickle>=3",
        "fsspec",
        "jinja2",
        "joblib",
        "kubernetes",
        "mashumaro",
        "numpy",
        "nvidia-ml-py",
        "psutil",
        "tblib>=3.2",
        "tenacity",
        "tqdm",
        "wrapt>=1.14",
        "xxhash>=3",
    ],
    extras_require={
        "flyte2": [FLYTE2],
        "examples": ["scikit-learn", "lightning", "transformers", "accelerate"],
    },
    entry_points={
        "console_scripts": [
            "flyte-pytorch = flytekitplugins.pytorch.cli:main",
            "flyte-pytorch-execute = flytekitplugins.pytorch.flyte2.pod_main:main",
        ],
        "lightning.pytorch.callbacks_factory": LIGHTNING_CALLBACKS,
        "lightning.fabric.callbacks_factory": LIGHTNING_CALLBACKS,
        "pytorch_lightning.callbacks_factory": LIGHTNING_CALLBACKS,
        "lightning_fabric.callbacks_factory": LIGHTNING_CALLBACKS,
    },
    classifiers=[
        "Intended Audience :: Science/Research",
        "Operating System :: POSIX :: Linux",
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
