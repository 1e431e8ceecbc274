"""Turns a fault of Firesteel's into an error that says so, with a script that repeats it."""

import dataclasses
import pickle
import tempfile
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _core
from firesteel._options import Options
from firesteel._subclasses import is_wrapper
from firesteel._warm.graphs import save_graph
from firesteel._warm.pickling import NotPortable, pickled

SCRIPT = """\
# Repeats an internal error of Firesteel, under PyTorch {version}. It holds no weights or data.
{description}
import torch

import firesteel._repro


def blank(sizes, strides, dtype, device):
    return torch.empty_strided(sizes, strides, dtype=dtype, device=device)


args = [
{args}
]
torch.set_grad_enabled({grad_mode})
{autocast}
firesteel._repro.compile_again({saved!r}, args)
"""


def spelling_of(arg: Any) -> str:
    if isinstance(arg, torch.Tensor) and not is_wrapper(arg):
        made = f"blank({tuple(arg.shape)}, {arg.stride()}, {arg.dtype}, {str(arg.device)!r})"
        # A number that Dynamo passes as a tensor may be compiled in.
        value = (
            f".fill_({spelling_of(arg.item())})"
            if arg.is_cpu and arg.dim() == 0 and not arg.is_complex()
            else ""
        )
        return made + value + ".requires_grad_()" * arg.requires_grad
    if arg is None or isinstance(arg, int | float):
        return f"float({str(arg)!r})" if isinstance(arg, float) else repr(arg)
    raise NotPortable(f"it takes a {type(arg).__name__}")


def write_script(graph: GraphModule, args: Sequence[Any], options: Options, reason: str) -> str:
    casts = [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]
    text = SCRIPT.format(
        version=torch.__version__,
        description="\n".join(f"# | {ascii(line)[1:-1]}" for line in f"{reason}\n{graph.code}".splitlines()),
        args="\n".join(f"    {spelling_of(arg)}," for arg in args),
        grad_mode=torch.is_grad_enabled(),
        autocast="\n".join(
            f"torch.autocast({x!r}, {torch.get_autocast_dtype(x)}).__enter__()" for x in casts
        ),
        saved=pickled((save_graph(graph), dataclasses.replace(options, cache=False, dump_dir=None))),
    )
    with tempfile.NamedTemporaryFile("w", prefix="firesteel-fault-", suffix=".py", delete=False) as file:
        file.write(text)
    return file.name


def internal_error(error: Exception, graph: GraphModule, args: Sequence[Any], options: Options) -> Exception:
    try:
        advice = f"Please report it with {write_script(graph, args, options, str(error))}, which repeats it."
    except (NotPortable, OSError) as obstacle:
        advice = (
            f"Please report it with the output of FIRESTEEL_DUMP_DIR. There is no script, since {obstacle}."
        )
    culprit = (
        "Firesteel or in a pass" if any(options.passes.values()) else "Firesteel, and not in your program"
    )
    return _core.CompileError(f"{error}\nThis is a fault in {culprit}. {advice}")


def compile_again(saved: bytes, args: list[Any]) -> None:
    from firesteel._tracing import VariantBuilder

    graph, options = pickle.loads(saved)
    VariantBuilder(graph.restored(), options)(tuple(args))
    print("It compiles without an error.")
