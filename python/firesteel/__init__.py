"""A torch.compile backend with a C++ core: `torch.compile(model, backend="firesteel")`."""

from firesteel._torch_version import require_built_torch

require_built_torch()

from firesteel._apply import apply
from firesteel._backend import backend
from firesteel._cache import CacheWarning
from firesteel._compile import compile
from firesteel._core import CompileError
from firesteel._explain import Explanation, explain
from firesteel._replace import replace
from firesteel._stats import stats
from firesteel._tracing import UntracedGraphWarning

__all__ = [
    "CacheWarning",
    "CompileError",
    "Explanation",
    "UntracedGraphWarning",
    "apply",
    "backend",
    "compile",
    "explain",
    "replace",
    "stats",
]
