"""Adapts `cond` and `while_loop`, whose operands may be integers, to the trace, which takes tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from firesteel import _core

Run = Callable[[GraphModule, Sequence[Any]], Any]
Body = Callable[[list[Tensor]], list[Tensor]]


def as_tensor(value: Any) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, torch.SymBool):
        node = value.node
        value = torch.SymInt(node.sym_ite(node.wrap_int(1), node.wrap_int(0)))
    return torch.scalar_tensor(value, dtype=torch.int64, device="cpu")


def tensors_of(operands: Sequence[Any]) -> list[Tensor]:
    return [x for x in operands if isinstance(x, Tensor)]


def with_tensors(operands: Sequence[Any], tensors: Sequence[Tensor]) -> list[Any]:
    """Integers need no passing, since a subgraph shares the sizes of the graph around it."""
    remaining = iter(tensors)
    return [next(remaining) if isinstance(x, Tensor) else x for x in operands]


class Cond(torch.autograd.Function):
    """Its backward is another `cond`, in which the branch that was taken runs again."""

    @staticmethod
    def forward(
        ctx: Any, trace: _core.Trace, branches: list[Body], predicate: Tensor, *operands: Tensor
    ) -> Any:
        ctx.trace, ctx.branches = trace, branches
        ctx.save_for_backward(predicate, *operands)
        return tuple(trace.cond(predicate, branches[0], branches[1], list(operands)))

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Any:
        predicate, *operands = ctx.saved_tensors
        needed = ctx.needs_input_grad[3:]

        def backward_of(branch: Body) -> Body:
            def run(tensors: list[Tensor]) -> list[Tensor]:
                inputs = [x.requires_grad_(wanted) for x, wanted in zip(tensors, needed, strict=False)]
                with torch.enable_grad():
                    pairs = zip(branch(inputs), tensors[len(inputs) :], strict=True)
                outputs, seeds = zip(*[pair for pair in pairs if pair[0].requires_grad], strict=True)
                wanted = [x for x in inputs if x.requires_grad]
                return list(torch.autograd.grad(outputs, wanted, seeds, materialize_grads=True))

            return run

        if_true, if_false = map(backward_of, ctx.branches)
        found = iter(ctx.trace.cond(predicate, if_true, if_false, [*operands, *gradients]))
        return None, None, None, *(next(found) if wanted else None for wanted in needed)


def cond(
    trace: _core.Trace,
    run: Run,
    predicate: Any,
    if_true: GraphModule,
    if_false: GraphModule,
    operands: Sequence[Any],
) -> Any:
    if isinstance(predicate, bool):
        return run(if_true if predicate else if_false, operands)
    is_tensor: list[bool] = []

    def branch(graph: GraphModule) -> Body:
        def body(tensors: list[Tensor]) -> list[Tensor]:
            results = run(graph, with_tensors(operands, tensors))
            is_tensor[:] = (isinstance(x, Tensor) for x in results)
            return list(map(as_tensor, results))

        return body

    results = Cond.apply(
        trace, [branch(if_true), branch(if_false)], as_tensor(predicate), *tensors_of(operands)
    )
    return tuple(x if kept else trace.item(x) for x, kept in zip(results, is_tensor, strict=True))


def while_loop(
    trace: _core.Trace,
    run: Run,
    goes_on: GraphModule,
    body: GraphModule,
    carried: Sequence[Any],
    others: Sequence[Any],
) -> Any:
    operands = [*map(as_tensor, carried), *tensors_of(others)]
    if torch.is_grad_enabled() and any(x.requires_grad for x in operands):
        raise NotImplementedError("the gradient of a loop is not traced")

    def as_carried(tensors: list[Tensor]) -> list[Any]:
        return [
            x if isinstance(like, Tensor) else trace.item(x)
            for like, x in zip(carried, tensors, strict=False)
        ]

    def call(graph: GraphModule, tensors: list[Tensor]) -> Any:
        return run(graph, [*as_carried(tensors), *with_tensors(others, tensors[len(carried) :])])

    results = trace.while_loop(
        lambda tensors: [as_tensor(call(goes_on, tensors))],
        lambda tensors: list(map(as_tensor, call(body, tensors))),
        operands,
        len(carried),
    )
    return tuple(as_carried(results))
