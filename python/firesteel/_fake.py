"""Result types of the ops that have no rule in the core, from PyTorch's fake tensors."""

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch._dynamo.source import ConstantSource
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.symbolic_shapes import DimDynamic, ShapeEnv, free_unbacked_symbols
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

Integer = int | torch.SymInt
Described = tuple[list[Integer], list[Integer], torch.dtype, str] | Integer | None
NewSize = Callable[[int, int], torch.SymInt]
LARGEST_SIZE = 2**48
# Their fourth result is scratch memory for the backward, whose size only the library knows.
WITH_WORKSPACE = ("aten::mkldnn_rnn_layer", "aten::_cudnn_rnn")


class Arithmetic(PythonReferenceAnalysis):
    int_truediv = staticmethod(operator.truediv)


class SizeBridge:
    """Gives each of our symbolic sizes a symbol of PyTorch's, and brings results and guards back."""

    def __init__(self) -> None:
        self.shapes = ShapeEnv()
        self.theirs: dict[str, Integer] = {}
        self.ours: dict[Any, torch.SymInt] = {}
        self.found_sizes = False

    def export(self, size: Integer) -> Integer:
        node: Any = getattr(size, "node", None)
        if isinstance(size, int) or (not node.is_late() and size < 2):
            return int(size)
        name = str(size)
        if name not in self.theirs:
            # A size that depends on data goes over with its made-up value, which stands for the general case.
            value, source = max(node.traced_value(), 2), ConstantSource(f"size{len(self.theirs)}")
            symbol = self.shapes.create_symbol(value, source, DimDynamic.DYNAMIC)
            self.theirs[name] = self.shapes.create_symintnode(symbol, hint=value, source=source)
            self.ours[symbol] = size
        return self.theirs[name]

    def evaluate(self, expr: Any) -> Any:
        return sympy_interp(Arithmetic, self.ours, expr)

    def bring_back(self, size: Integer) -> Integer:
        return size if isinstance(size, int) else self.evaluate(size.node.expr)

    def adopt_new_sizes(self, sizes: list[Integer], new_size: NewSize) -> None:
        """The program learns a new size by looking at a result, so it must be one of a result's sizes."""
        for size in sizes:
            symbol = None if isinstance(size, int) else size.node.expr
            if symbol is not None and symbol.is_Symbol and symbol not in self.ours:
                bounds = self.shapes.var_to_range[symbol]
                self.ours[symbol] = new_size(int(max(bounds.lower, 0)), int(min(bounds.upper, LARGEST_SIZE)))
                self.found_sizes = True

    def bring_back_guards(self) -> None:
        for guard in self.shapes.guards:
            holds = not free_unbacked_symbols(guard.expr) and self.evaluate(guard.expr)
            if not holds and not (isinstance(holds, torch.SymBool) and holds.node.expect_true("", 0)):
                raise NotImplementedError(f"its result type holds only if {guard.expr}")


def find_op(name: str, overload: str) -> Any:
    namespace, packet = name.split("::")
    return getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")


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

    def __call__(self, name: str, overload: str, values: list[Any], new_size: NewSize) -> list[Described]:
        key = (name, overload, key_of(values))
        if key in self.answers:
            return self.answers[key]
        sizes = SizeBridge()
        answer = [
            describe(name, result, sizes, new_size) for result in run_fake(name, overload, values, sizes)
        ]
        if name in WITH_WORKSPACE:
            answer[3] = [], [], torch.uint8, "meta"
        if name == "aten::multilabel_margin_loss_forward" and values[0].dim() < 2:
            raise NotImplementedError("PyTorch's fake of it has the wrong size")
        sizes.bring_back_guards()
        if not sizes.found_sizes:
            self.answers[key] = answer
        return answer


def run_fake(name: str, overload: str, values: list[Any], sizes: SizeBridge) -> list[Any]:
    """What the op returns anew, as a flat list."""
    op = find_op(name, overload)

    def fake(value: Any) -> Any:
        if isinstance(value, list):
            return [fake(element) for element in value]
        if isinstance(value, torch.SymInt):
            return sizes.export(value)
        if not isinstance(value, torch.Tensor):
            return value
        if value.device.type == "meta":  # a workspace
            return torch.empty(0, dtype=value.dtype, device=values[0].device)
        shape = fake(list(value.shape))
        if value.is_contiguous():
            return torch.empty(shape, dtype=value.dtype, device=value.device)
        return torch.empty_strided(shape, fake(list(value.stride())), dtype=value.dtype, device=value.device)

    with torch.no_grad(), FakeTensorMode(shape_env=sizes.shapes):
        given = list(zip(op._schema.arguments, fake(values), strict=True))
        results = op(
            *(x for a, x in given if not a.kwarg_only), **{a.name: x for a, x in given if a.kwarg_only}
        )

    fresh: list[Any] = []
    returns = op._schema.returns
    for declared, result in zip(returns, results if len(returns) > 1 else [results], strict=True):
        if not (declared.alias_info and declared.alias_info.is_write):
            fresh += result if isinstance(result, list | tuple) else [result]
    return fresh


def describe(name: str, result: Any, sizes: SizeBridge, new_size: NewSize) -> Described:
    if result is None:
        return None
    # An attention kernel hands its backward the longest lengths. Any other integer may come from data.
    if name.startswith("aten::") and name.endswith("_attention") and isinstance(result, Integer):
        return sizes.bring_back(result)
    if not isinstance(result, torch.Tensor) or result.layout != torch.strided:
        raise NotImplementedError(f"{name} returns something other than dense tensors")
    sizes.adopt_new_sizes(list(result.shape), new_size)
    shape, strides = (list(map(sizes.bring_back, part)) for part in (result.shape, result.stride()))
    return shape, strides, result.dtype, str(result.device)
