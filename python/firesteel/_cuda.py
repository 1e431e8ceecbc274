"""Tells the core where CUDA's libraries are. It loads them when a graph first needs them."""

import os
from pathlib import Path

import torch

from firesteel import _core


def find_nvrtc() -> str:
    """The one that pip installed with PyTorch, or else the system's."""
    name = f"libnvrtc.so.{(torch.version.cuda or '').partition('.')[0]}"
    return str(next(Path(torch.__file__).parent.parent.glob(f"nvidia/*/lib/{name}"), name))


def allocator_suits_graphs() -> bool:
    """A graph's temporaries must stay allocated, which only the caching allocator's pools see to."""
    is_off = os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING", "0") != "0"
    return torch.cuda.is_initialized() and torch.cuda.get_allocator_backend() == "native" and not is_off


_core.set_cuda_libraries("libcuda.so.1", find_nvrtc())
