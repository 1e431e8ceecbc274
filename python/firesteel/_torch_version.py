"""The extension uses PyTorch's C++ interface, which changes between versions."""

from importlib.resources import files

import torch


def require_same_version(built: str, installed: str) -> None:
    """Builds of one version, such as 2.11.0+cpu and 2.11.0+cu130, share their interface."""
    built, installed = built.partition("+")[0], installed.partition("+")[0]
    if built != installed:
        raise ImportError(
            f"Firesteel was built for PyTorch {built}, but PyTorch {installed} is installed. "
            "Build it again from its source folder, with "
            "`pip install --force-reinstall --no-deps --no-cache-dir .`, "
            f"or install the PyTorch that it was built for, with `pip install torch=={built}`."
        )


def require_built_torch() -> None:
    require_same_version(files("firesteel").joinpath("torch_version.txt").read_text(), torch.__version__)
