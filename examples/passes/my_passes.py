"""Two passes of a user's own: one over Dynamo's graph, and one written as a pattern."""

import operator

import torch
import torch.nn.functional as F
from torch.fx import Graph, Node

import firesteel


def merge_linears(graph: Graph, at_least: int = 2) -> int:
    """Linear layers that share their input become one. At `pre_grad`, their gradients do too."""
    groups: dict[tuple[Node, bool], list[Node]] = {}
    methods = [node for node in graph.nodes if node.op == "call_method"]
    written = {node.args[0] for node in methods if node.target.endswith("_")}
    for node in graph.find_nodes(op="call_function", target=F.linear):
        x, weight, bias = (*node.args, None)[:3]
        # A weight that is an input of the graph cannot depend on another of the products.
        are_inputs = all(each is None or each.op == "placeholder" for each in (weight, bias))
        if are_inputs and not node.kwargs and written.isdisjoint([x, node]):
            groups.setdefault((x, bias is None), []).append(node)

    chosen = {key: nodes for key, nodes in groups.items() if len(nodes) >= at_least}
    for (x, has_no_bias), nodes in chosen.items():
        with graph.inserting_before(nodes[0]):
            weight = graph.call_function(torch.cat, ([node.args[1] for node in nodes],))
            bias = (
                None if has_no_bias else graph.call_function(torch.cat, ([node.args[2] for node in nodes],))
            )
            whole = graph.call_function(F.linear, (x, weight, bias))
            widths = [node.meta["example_value"].shape[-1] for node in nodes]
            parts = graph.call_function(torch.split, (whole, widths, -1))
            for k, node in enumerate(nodes):
                part = graph.call_function(operator.getitem, (parts, k))
                node.replace_all_uses_with(graph.call_method("contiguous", (part,)))
        for node in nodes:
            graph.erase_node(node)
    return len(chosen)


def divide_by_one(x: torch.Tensor) -> torch.Tensor:
    return x / 1.0


# diffusers ends each block by dividing by a scale factor, which is usually one.
drop_division = firesteel.replace(divide_by_one, lambda x: x, [torch.empty(2)], when=torch.is_floating_point)
