"""Builds a variant of a Dynamo graph for the arguments of one call."""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import GraphModule

from firesteel import _core, _cuda, _stats
from firesteel._cache import opened_store
from firesteel._dump import Dump
from firesteel._dynamism import Dynamism, dynamism_of
from firesteel._fake import FakeInference
from firesteel._interpreter import Interpreter
from firesteel._log import log
from firesteel._options import Options
from firesteel._pass_runner import PassRunner
from firesteel._pre_grad import run_pre_grad
from firesteel._progress import progress_shown
from firesteel._repro import internal_error
from firesteel._second_order import Rerun
from firesteel._splitting import require_ops
from firesteel._subclasses import Arguments, Subclasses, open_tangents

Completion = Callable[[Sequence[Any]], Sequence[Any]]
TRACED_TYPES = (torch.Tensor, torch.SymInt, torch.SymBool)


class UntracedGraphWarning(UserWarning):
    """A graph could not be traced, and runs op by op as Dynamo captured it."""


def ambient_state() -> tuple[object, ...]:
    """Settings that a graph may switch, but that a compiled program does not switch back or forth."""
    autocast = [(torch.is_autocast_enabled(d), torch.get_autocast_dtype(d)) for d in ("cpu", "cuda")]
    return (*autocast, torch.are_deterministic_algorithms_enabled())


def leave_transforms() -> None:
    """None is active when a trace starts."""
    torch._C._functorch.pop_dynamic_layer_stack_and_undo_to_depth(0)
    with contextlib.suppress(RuntimeError):  # nothing else tells whether one is open
        torch._C._exit_dual_level(level=0)


@contextlib.contextmanager
def state_restored() -> Iterator[None]:
    """A trace that fails halfway must not leave a mode switched on."""
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.set_grad_enabled(torch.is_grad_enabled()))
        for device in ("cpu", "cuda"):
            stack.callback(torch.set_autocast_enabled, device, torch.is_autocast_enabled(device))
            stack.callback(torch.set_autocast_dtype, device, torch.get_autocast_dtype(device))
        stack.callback(torch.set_autocast_cache_enabled, torch.is_autocast_cache_enabled())
        stack.callback(leave_transforms)
        stack.enter_context(torch.autograd.forward_ad._set_fwd_grad_enabled(torch._C._is_fwd_grad_enabled()))
        if torch._C._autograd._saved_tensors_hooks_get_disabled_error_message() is None:
            stack.callback(torch._C._autograd._saved_tensors_hooks_enable)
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
    subclasses: Subclasses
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
    args: Arguments,
    dynamism: list[Dynamism],
    changing: list[int],
    overlaps: list[_core.Overlap],
    splitting_ops: Sequence[str],
) -> Attempt:
    subclasses = Subclasses(args)
    trace = _core.Trace(tuple(args.values), dynamism, overlaps, changing, FakeInference(), subclasses)
    interpreter = Interpreter(trace, splitting_ops)
    grad_mode, ambient = torch.is_grad_enabled(), ambient_state()
    try:
        inputs = trace.inputs()
        with state_restored(), autograd_on_this_thread(), trace:
            outputs = interpreter.run(graph, subclasses.inputs(trace, inputs))
            subclasses.require_unchanged()
            if ambient_state() != ambient:
                return Attempt(interpreter, subclasses, problem="it leaves autocast or determinism switched")
            new_grad_mode = None if torch.is_grad_enabled() == grad_mode else not grad_mode
        if (found := trace.overlaps_found()) != overlaps:
            return trace_graph(graph, args, [], changing, found, splitting_ops)
        with autograd_on_this_thread():
            trace.finish([x for x in outputs if isinstance(x, TRACED_TYPES)])
    except Exception as error:  # if the program itself is at fault, running it raises that again
        return Attempt(interpreter, subclasses, problem=interpreter.describe(error))
    return Attempt(interpreter, subclasses, completion_for(outputs, new_grad_mode))


class VariantBuilder:
    def __init__(self, graph: GraphModule, options: Options) -> None:
        self.graph = graph
        self.options = options
        require_ops(options.splitting_ops)
        placeholders = graph.graph.find_nodes(op="placeholder")
        self.dynamism = [dynamism_of(node) for node in placeholders]
        self.has_warned = False
        self.first_floats: dict[int, float] = {}
        self.changing_floats: set[int] = set()

    def __call__(self, given: tuple[Any, ...]) -> tuple[_core.Variant, Callable[..., Any] | None, list[Any]]:
        """Gives a variant, what completes its outputs or runs in its place, and where its parts are."""
        args = Arguments(given)
        dump = Dump(self.options.dump_dir) if self.options.dump_dir else None
        compilation = None
        try:
            if dump:
                dump.add_bytecode()
            compilation, *result = self.build(args, PassRunner(self.options, dump))
        finally:
            if dump:
                dump.finish(compilation)
        _stats.record(compilation)
        if compilation.untraced:
            self.warn(compilation.untraced)
        return result[0], result[1], args.fetches

    def build(self, args: Arguments, runner: PassRunner) -> tuple[_stats.Compilation, Any, Any]:
        given, splitting_ops = args.values[: args.count], self.options.splitting_ops
        changing = self.changing_elements(args.values)
        dynamism = [self.dynamism[position].get(path, []) for position, path in args.origins]

        def survey(graph: GraphModule) -> Interpreter | None:
            with torch.no_grad():
                attempt = trace_graph(graph, args, dynamism, changing, [], splitting_ops)
            return None if attempt.problem else attempt.interpreter

        graph = run_pre_grad(self.graph, given, runner, survey)
        began = time.perf_counter()
        attempt = trace_graph(graph, args, dynamism, changing, [], splitting_ops)
        if attempt.problem and (changing or any(map(any, dynamism))):
            # Some code takes only concrete numbers. If that is not the trouble, keep the wider signature.
            concrete = trace_graph(graph, args, [], [], [], splitting_ops)
            concrete.why_fixed = attempt.problem
            attempt = attempt if concrete.problem else concrete
        trace = attempt.interpreter.trace
        runner.seconds["trace"] += time.perf_counter() - began
        if attempt.problem:
            return _stats.Compilation(dict(runner.seconds), untraced=attempt.problem), trace.untraced(), graph

        try:
            variant, settings = self.compile(trace, runner, args)
        except Exception as error:
            if runner.blames_user or isinstance(
                error, Warning | OSError | MemoryError | torch.OutOfMemoryError
            ):
                raise
            raise internal_error(error, self.graph, given, self.options) from error
        if training := variant.training():
            plain = dataclasses.replace(self.options, passes={}, check_passes=False, compile_sizes=())
            variant.set_backward_helpers(
                Rerun(graph, given, training, functools.partial(compile_graph, options=plain)),
                functools.partial(open_tangents, attempt.subclasses.tangents),
            )
        for stage, taken in variant.times().items():
            runner.seconds[stage] += taken
        compilation = _stats.Compilation(
            dict(runner.seconds),
            _stats.steps_of(variant),
            variant,
            matches=dict(+runner.matches),
            near_misses=runner.near_misses,
            why_fixed=attempt.why_fixed,
            kernels_compiled=settings.kernels_compiled,
            kernels_loaded=settings.kernels_loaded,
        )
        return compilation, variant, attempt.completion

    def compile(
        self, trace: _core.Trace, runner: PassRunner, args: Arguments
    ) -> tuple[_core.Variant, _core.Settings]:
        options = self.options
        if options.check_passes:
            runner.real_inputs = trace.real_inputs()
        uses_graphs = options.cuda_graphs and _cuda.allocator_suits_graphs()
        frozen = args.weights() if options.freeze else []
        with opened_store(options) as store:
            settings = _core.Settings(
                uses_graphs, options.disabled_passes, options.compile_sizes, store, frozen
            )
            with progress_shown(settings, len(options.compile_sizes)):
                variant = trace.compile(settings, runner)
        for problem in (skipped := variant.skipped_sizes()):
            log.info("no program for the size %s", problem)
        if len(skipped) > 0 and variant.program_count() == 1:
            warnings.warn(
                f"Firesteel built none of compile_sizes for a graph. For {skipped[-1]}.", stacklevel=1
            )
        return variant, settings

    def changing_elements(self, args: Sequence[Any]) -> list[int]:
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
