"""The ops of `splitting_ops`, which a program calls as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import Node
from torch.utils._pytree import tree_leaves


def op_name(given: Any) -> str:
    """As the dispatcher spells it: `library::name`, with `.overload` if only one is meant."""
    given = getattr(given, "_opoverload", given)
    if not isinstance(given, str | OpOverload | OpOverloadPacket):
        raise ValueError(
            f"{given!r}, in splitting_ops, is neither an op nor a name such as 'mylib::attention'."
        )
    name = str(given).strip().removeprefix("torch.ops.").removesuffix(".default")
    return name if "::" in name else name.replace(".", "::", 1)


def require_ops(names: Sequence[str]) -> None:
    for name in names:
        found: Any = torch.ops
        for part in name.replace("::", ".").split("."):
            found = getattr(found, part, None)
        if not isinstance(found, OpOverload | OpOverloadPacket):
            raise ValueError(f"splitting_ops names {name!r}, but no such op is registered.")


def must_stay_whole(node: Node, args: Any, kwargs: Any, names: Sequence[str]) -> bool:
    """Autograd replaces a composite op by its parts, so it is bypassed where no gradient is needed."""
    target = node.target
    is_op = isinstance(target, OpOverload | OpOverloadPacket)
    name = op_name(target) if is_op else f"aten::{getattr(target, '__name__', target)}"
    if name not in names and name.partition(".")[0] not in names:
        return False
    return not torch.is_grad_enabled() or not any(
        isinstance(x, torch.Tensor) and x.requires_grad for x in tree_leaves((args, kwargs))
    )
