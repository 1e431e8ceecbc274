"""Passes over Dynamo's own graph. They come before autograd, so the gradient follows what they write."""

import copy
import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import detect_fake_mode
from torch.fx import GraphModule, Node, map_arg
from torch.utils._pytree import tree_leaves, tree_map_only

from firesteel import _core
from firesteel._interpreter import Interpreter
from firesteel._pass_runner import PassRunner
from firesteel._passes import FxPass, NativePass, name_of
from firesteel._replace import Replace, as_list

# Traces the graph without gradients, and gives the interpreter that did, or None if it cannot.
Survey = Callable[[GraphModule], Interpreter | None]


def example_of(node: Node) -> Any:
    return node.meta.get("example_value")


def output_types(module: GraphModule) -> list[str]:
    def describe(x: Any) -> str:
        return f"{x.dtype}{list(x.shape)}" if isinstance(x, Tensor) else "not a tensor"

    return list(map(describe, tree_leaves(map_arg(module.graph.output_node().args[0], example_of))))


def infer_examples(module: GraphModule, known: dict[Node, str]) -> None:
    """Gives new and changed nodes, and what follows from them, their example values and source lines."""
    mode = detect_fake_mode([example_of(node) for node in module.graph.nodes])
    changed: set[Node] = set()
    for node in reversed(module.graph.nodes):
        if "stack_trace" not in node.meta and node.users:
            node.meta["stack_trace"] = next(iter(node.users)).meta.get("stack_trace")
    for node in module.graph.nodes:
        is_as_before = known.get(node) == signature_of(node)
        if (
            mode is None
            or not node.op.startswith("call_")
            or (is_as_before and changed.isdisjoint(node.all_input_nodes))
        ):
            continue
        args, kwargs = map_arg(
            (node.args, node.kwargs),
            lambda x: example_of(x) if x.op != "get_attr" else getattr(module, str(x.target)),
        )
        try:
            with mode, torch.no_grad():
                value = getattr(torch.fx.Interpreter(module), node.op)(node.target, args, kwargs)
        except Exception as error:
            raise ValueError(f"at the node {node.format_node()}: {error}") from error
        if repr(value) != repr(example_of(node)):
            node.meta["example_value"] = value
            changed.add(node)


def signature_of(node: Node) -> str:
    return repr((node.target, node.args, node.kwargs))


def replace_in(module: GraphModule, rule: Replace, survey: Survey) -> int:
    """Matches in the graph's trace, so that any spelling of an op will do, and edits the graph itself."""
    interpreter = survey(module)
    if interpreter is None:
        return 0
    trace, graph = interpreter.trace, module.graph
    order = {node: position for position, node in enumerate(graph.nodes)}
    holders: dict[int, list[Node]] = {}
    for node in graph.nodes:
        value = interpreter.values.get(node)
        if isinstance(value, Tensor) and not trace.was_written(value):
            holders.setdefault(trace.value_id(value), []).append(node)
    # Below these, the trace does not show what autograd would do.
    borders = [order[node] for node in graph.nodes if node.op.startswith("call_") and changes_autograd(node)]

    count, taken = 0, set[int]()
    for input_ids, output_ids, inner_ids, numbers in rule.find(_core.StagedGraph(trace), applies=False):
        if not taken.isdisjoint(inner_ids) or any(each not in holders for each in (*input_ids, *output_ids)):
            continue
        inner = [node for each in inner_ids for node in holders.get(each, ())]
        outputs = [holders[each][0] for each in output_ids]
        inputs = [holders[each][0] for each in input_ids]
        first, last = (choose(map(order.__getitem__, inner)) for choose in (min, max))
        place = min(outputs, key=order.__getitem__)
        if (
            any(first <= border <= last for border in borders)
            or max(map(order.__getitem__, inputs)) >= order[place]
        ):
            continue
        with graph.inserting_before(place):
            call = graph.call_function(as_node_target(rule), tuple(rule.arguments(inputs, numbers)))
            results = [graph.call_function(operator.getitem, (call, k)) for k in range(len(outputs))]
        for each, old, new in zip(output_ids, outputs, results, strict=True):
            old.replace_all_uses_with(new)
            order[new], holders[each] = order[place], [new]
        for node in sorted(inner, key=order.__getitem__, reverse=True):
            if not node.users:
                graph.erase_node(node)
        taken.update(inner_ids)
        count += 1
    return count


def changes_autograd(node: Node) -> bool:
    name = getattr(node.target, "__name__", str(node.target))
    return isinstance(node.target, torch._ops.HigherOrderOperator) or name.endswith(
        ("grad_enabled", "autocast")
    )


def as_node_target(rule: Replace) -> Callable[..., list[Tensor]]:
    def replacement(*args: Any) -> list[Tensor]:
        return as_list(rule.replacement(*args))

    return replacement


def run_pre_grad(
    original: GraphModule, args: Sequence[Any], runner: PassRunner, survey: Survey
) -> GraphModule:
    passes = [
        each for each in runner.enabled(runner.passes_at("pre_grad")) if not isinstance(each, NativePass)
    ]
    if runner.wants_text:
        runner.dump("dynamo", original.print_readable(print_output=False))
    if not passes:
        return original
    module = GraphModule(original, copy.deepcopy(original.graph))

    def evaluate() -> Any:
        with torch.no_grad():
            return torch.fx.Interpreter(module).run(*tree_map_only(Tensor, Tensor.clone, args))

    for each in passes:
        known, types = {node: signature_of(node) for node in module.graph.nodes}, output_types(module)
        with runner.running(each, evaluate):
            runner.matches[name_of(each)] += (
                each.edit(module) if isinstance(each, FxPass) else replace_in(module, each, survey)
            )
            module.graph.lint()
            infer_examples(module, known)
            if (now := output_types(module)) != types:
                raise ValueError(f"{module.graph.output_node().format_node()} gives {now}, and gave {types}")
        module.recompile()
        if runner.wants_text:
            runner.dump(name_of(each), module.print_readable(print_output=False))
    return module
