"""`torch.compile`, with a warm start."""

import contextlib
import os
from collections.abc import Mapping
from typing import Any

import torch
from torch._dynamo.eval_frame import OptimizeContext
from torch._dynamo.hooks import Hooks

from firesteel._backend import backend
from firesteel._options import parse_options
from firesteel._warm.callback import WarmStart


def compile(
    model: Any = None,
    *,
    dynamic: bool | None = None,
    fullgraph: bool = False,
    mode: str | None = None,
    options: Mapping[str, object] | None = None,
) -> Any:
    """Like `torch.compile(model, backend="firesteel")`, but a later process need not run Dynamo again."""
    parse_options(mode, options or {})
    wrapper = torch._TorchCompileWrapper(backend, mode, dict(options or {}), dynamic)
    if os.environ.get("TORCHDYNAMO_DISABLE") == "1":
        return torch.compile(model, backend=backend)
    context = OptimizeContext(
        WarmStart(wrapper, fullgraph),
        contextlib.nullcontext,
        first_ctx=True,
        fullgraph=fullgraph,
        dynamic=dynamic,
        rebuild_ctx=lambda: torch._dynamo.optimize(wrapper, nopython=fullgraph, dynamic=dynamic),
        hooks=Hooks(),
    )
    return context if model is None else context(model)
