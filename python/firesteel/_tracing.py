"""Builds a variant of a Dynamo graph for the arguments of one call."""

import contextlib
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from firesteel import _core, _cuda, _stats
from firesteel._fake import FakeInference
from firesteel._interpreter import Interpreter
from firesteel._options import Options
from firesteel._pass_runner import PassRunner
from firesteel._pre_grad import run_pre_grad
from firesteel._second_order import Rerun

Dynamism = list[tuple[str, int, bool] | None]
Completion = Callable[[Sequence[Any]], Sequence[Any]]
TRACED_TYPES = (torch.Tensor, torch.SymInt, torch.SymBool)


class UntracedGraphWarning(UserWarning):
    """A graph could not be traced, and runs op by op as Dynamo captured it."""


def dynamism_of(example: object) -> Dynamism:
    """Names each size and stride of a tensor, or an integer, that Dynamo left symbolic."""

    def name(size: object) -> tuple[str, int, bool] | None:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return None
        known = size.node.shape_env and size.node.shape_env.var_to_range.get(size.node.expr)
        least = int(max(known.lower, -(2**62))) if known else -(2**62)
        return str(size.node.expr), least, bool(free_unbacked_symbols(size.node.expr))

    if isinstance(example, torch.Tensor) and example.layout == torch.strided and not example.is_nested:
        return [name(size) for size in (*example.shape, *example.stride())]
    return [name(example)]


def ambient_state() -> tuple[object, ...]:
    """Settings that a graph may switch, but that a compiled program does not switch back or forth."""
    autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return (*autocast, torch.are_deterministic_algorithms_enabled())


@contextlib.contextmanager
def state_restored() -> Iterator[None]:
    """A trace that fails halfway must not leave a mode switched on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        yield


@contextlib.contextmanager
def autograd_on_this_thread() -> Iterator[None]:
    """The trace belongs to one thread, and the user's saved-tensor hooks are for real tensors."""
    with (
        torch.autograd.set_multithreading_enabled(False),
        torch._dynamo.utils._disable_saved_tensors_hooks_during_tracing(),
    ):
        yield


@dataclass
class Attempt:
    interpreter: Interpreter
    completion: Completion | None = None
    problem: str | None = None
    why_fixed: str | None = None


def completion_for(outputs: Sequence[Any], grad_mode: bool | None) -> Completion | None:
    """Puts the outputs that are plain constants back, and leaves the grad mode as the graph does."""
    constants = {place: x for place, x in enumerate(outputs) if not isinstance(x, TRACED_TYPES)}
    if not constants and grad_mode is None:
        return None

    def complete(computed: Sequence[Any]) -> Sequence[Any]:
        if grad_mode is not None:
            torch._C._set_grad_enabled(grad_mode)
        merged = list(computed)
        for place, constant in constants.items():
            merged.insert(place, constant)
        return merged

    return complete


def trace_graph(
    graph: GraphModule,
    args: tuple[Any, ...],
    dynamism: list[Dynamism],
    changing: list[int],
    overlaps: list[_core.Overlap],
) -> Attempt:
    trace = _core.Trace(args, dynamism, overlaps, changing, FakeInference())
    interpreter = Interpreter(trace)
    grad_mode, ambient = torch.is_grad_enabled(), ambient_state()
    try:
        inputs = trace.inputs()
        with state_restored(), autograd_on_this_thread(), trace:
            outputs = interpreter.run(graph, inputs)
            if ambient_state() != ambient:
                return Attempt(interpreter, problem="it leaves autocast or determinism switched")
            new_grad_mode = None if torch.is_grad_enabled() == grad_mode else not grad_mode
        if (found := trace.overlaps_found()) != overlaps:
            return trace_graph(graph, args, [], changing, found)
        with autograd_on_this_thread():
            trace.finish([x for x in outputs if isinstance(x, TRACED_TYPES)])
    except Exception as error:  # if the program itself is at fault, running it raises that again
        return Attempt(interpreter, problem=interpreter.describe(error))
    return Attempt(interpreter, completion_for(outputs, new_grad_mode))


class VariantBuilder:
    def __init__(self, graph: GraphModule, options: Options) -> None:
        self.graph = graph
        self.options = options
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.dynamism = [dynamism_of(node.meta.get("example_value")) for node in placeholders]
        self.has_warned = False
        self.first_floats: dict[int, float] = {}
        self.changing_floats: set[int] = set()

    def __call__(self, args: tuple[Any, ...]) -> tuple[_core.Variant, Callable[..., Any] | None]:
        """Gives a variant, and what completes its outputs, or runs in its place if it is untraced."""
        changing, runner = self.changing_elements(args), PassRunner(self.options)

        def survey(graph: GraphModule) -> Interpreter | None:
            with torch.no_grad():
                attempt = trace_graph(graph, args, self.dynamism, changing, [])
            return None if attempt.problem else attempt.interpreter

        graph = run_pre_grad(self.graph, args, runner, survey)
        began = time.perf_counter()
        attempt = trace_graph(graph, args, self.dynamism, changing, [])
        if attempt.problem and (changing or any(map(any, self.dynamism))):
            # Some code takes only concrete numbers. If that is not the trouble, keep the wider signature.
            concrete = trace_graph(graph, args, [], [], [])
            concrete.why_fixed = attempt.problem
            attempt = attempt if concrete.problem else concrete
        trace, seconds = attempt.interpreter.trace, {"trace": time.perf_counter() - began}
        if attempt.problem:
            _stats.record_untraced(attempt.problem, seconds)
            self.warn(attempt.problem)
            return trace.untraced(), graph

        if self.options.check_passes:
            runner.real_inputs = trace.real_inputs()
        uses_graphs = self.options.cuda_graphs and _cuda.allocator_suits_graphs()
        variant = trace.compile(_core.Settings(uses_graphs, list(self.options.disabled_passes)), runner)
        if training := variant.training():
            plain = Options(cuda_graphs=self.options.cuda_graphs)
            variant.set_rerun(Rerun(graph, args, training, functools.partial(compile_graph, options=plain)))
        _stats.record_program(
            variant, seconds | runner.seconds, +runner.matches, runner.near_misses, attempt.why_fixed
        )
        return variant, attempt.completion

    def changing_elements(self, args: tuple[Any, ...]) -> list[int]:
        """Dynamo passes floats as tensors, most of which never change. Each is a constant until it does."""
        integers = []
        for position, arg in enumerate(args):
            if type(arg) is not torch.Tensor or not arg.is_cpu or arg.numel() != 1 or arg.is_complex():
                continue
            if not arg.is_floating_point():
                integers.append(position)
            elif self.first_floats.setdefault(position, arg.item()) != arg.item():
                self.changing_floats.add(position)
        return [*integers, *self.changing_floats]

    def warn(self, problem: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            message = f"Firesteel could not trace a graph, so it runs uncompiled: {problem}"
            warnings.warn(message, UntracedGraphWarning, stacklevel=1)


def compile_graph(graph: GraphModule, options: Options) -> Callable[..., Any]:
    return _core.CompiledGraph(VariantBuilder(graph, options), graph)
