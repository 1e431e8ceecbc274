"""Result types of the ops that have no rule in the core, from PyTorch's fake tensors."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

Described = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, str]


def infer_with_fake_tensors(name: str, overload: str, values: list[Any]) -> list[Described | None]:
    """Describes each tensor that the op returns anew. This fixes the sizes that it is given."""
    namespace, packet = name.split("::")
    op = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")

    def fake(value: Any) -> Any:
        if isinstance(value, list):
            return [fake(element) for element in value]
        if isinstance(value, torch.SymInt):
            return int(value)
        if not isinstance(value, torch.Tensor):
            return value
        sizes, strides = fake(list(value.shape)), fake(list(value.stride()))
        return torch.empty_strided(sizes, strides, dtype=value.dtype, device=value.device)

    with torch.no_grad(), FakeTensorMode():
        given = list(zip(op._schema.arguments, fake(values), strict=True))
        results = op(
            *(x for a, x in given if not a.kwarg_only), **{a.name: x for a, x in given if a.kwarg_only}
        )

    described: list[Described | None] = []
    returns = op._schema.returns
    for declared, result in zip(returns, results if len(returns) > 1 else [results], strict=True):
        if declared.alias_info and declared.alias_info.is_write:
            continue
        for x in result if isinstance(result, list | tuple) else [result]:
            if x is not None and not (isinstance(x, torch.Tensor) and x.layout == torch.strided):
                raise NotImplementedError(f"{name} returns something other than dense tensors")
            described.append(None if x is None else (tuple(x.shape), x.stride(), x.dtype, str(x.device)))
    return described
