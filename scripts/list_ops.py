"""Prints docs/ops.md."""

import textwrap

import torch

from firesteel import _core

# The tracer answers or rewrites these itself.
IN_THE_TRACER = ("aten::sym_", "aten::resize_", "aten::as_strided")
INTRODUCTION = """\
# Ops

`python scripts/list_ops.py > docs/ops.md` writes this page.

A *native* op becomes generated code, or Firesteel's own kernel. On CUDA, large products and convolutions
go to [libraries](cuda.md#what-runs-where). A *library* op is left to PyTorch's tuned kernel by choice. Any
other op is a *fallback*, as is a native one with arguments that its lowering does not take, such as
complex numbers. In-place, `out=`, `foreach` and composite ops count as the ops that they are made of.
"""


def kind_of(name: str, table: dict[str, bool]) -> str:
    if name.startswith(IN_THE_TRACER) or name.removesuffix(".out") in table:
        return "library" if table.get(name) else "native"
    is_composite = torch._C._dispatch_has_kernel_for_dispatch_key(name, "CompositeImplicitAutograd")
    return "native" if is_composite else "fallback"


def core_ops() -> list[str]:
    def is_core(name: str) -> bool:
        packet, _, overload = name.removeprefix("aten::").partition(".")
        op = getattr(getattr(torch.ops.aten, packet), overload or "default", None)
        return torch.Tag.core in getattr(op, "tags", ())

    return [
        name for name in torch._C._dispatch_get_all_op_names() if name.startswith("aten::") and is_core(name)
    ]


def page() -> str:
    table, core = _core.ops_in_table(), core_ops()
    parts = [INTRODUCTION]
    for title, names in (("The core ATen set", core), ("Other ops", table.keys() - core)):
        parts.append(f"## {title}\n")
        for kind in ("native", "library", "fallback"):
            if found := sorted(x.removeprefix("aten::") for x in names if kind_of(x, table) == kind):
                listed = f"**{kind.capitalize()}, {len(found)} of {len(names)}:** " + ", ".join(
                    f"`{x}`" for x in found
                )
                parts.append(textwrap.fill(listed, 110) + "\n")
    return "\n".join(parts)


if __name__ == "__main__":
    print(page(), end="")
