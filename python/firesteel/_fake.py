"""Result types of the ops that have no rule in the core, from PyTorch's fake tensors."""

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode

Described = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, str] | int | None


def key_of(value: Any) -> Any:
    if isinstance(value, list):
        return tuple(map(key_of, value))
    if isinstance(value, torch.Tensor):
        return str((value.shape, value.stride(), value.dtype, value.device))
    return repr(value)


class FakeInference:
    """Serves one trace. Repeated layers ask the same question, so answers are kept."""

    def __init__(self) -> None:
        self.answers: dict[Any, list[Described]] = {}

    def __call__(self, name: str, overload: str, values: list[Any]) -> list[Described]:
        key = (name, overload, key_of(values))
        if key not in self.answers:
            self.answers[key] = infer(name, overload, values)
        return self.answers[key]


def infer(name: str, overload: str, values: list[Any]) -> list[Described]:
    """Describes each tensor or integer that the op returns anew."""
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

    described: list[Described] = []
    returns = op._schema.returns
    for declared, result in zip(returns, results if len(returns) > 1 else [results], strict=True):
        if declared.alias_info and declared.alias_info.is_write:
            continue
        for x in result if isinstance(result, list | tuple) else [result]:
            if isinstance(x, torch.Tensor) and x.layout == torch.strided:
                described.append((tuple(x.shape), x.stride(), x.dtype, str(x.device).replace("meta", "cpu")))
            elif x is None and isinstance(declared.type, torch.TensorType):
                described.append(((0,), (1,), torch.uint8, "cpu") if name.endswith("_attention") else None)
            elif x is None or (type(x) is int and name.endswith("_attention")):
                described.append(x)
            else:
                raise NotImplementedError(f"{name} returns something other than dense tensors")
    return described
