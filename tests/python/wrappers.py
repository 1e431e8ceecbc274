"""Small wrapper subclasses, and the comparison of functions of them with eager."""

import torch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

import firesteel
from firesteel._stats import recording
from oracle import assert_same


class Wrapper(torch.Tensor):
    dispatches = 0

    @classmethod
    def like(cls, part):
        return torch.Tensor._make_wrapper_subclass(
            cls, part.shape, part.stride(), part.storage_offset(), dtype=part.dtype, device=part.device
        )

    def __repr__(self):
        return f"{type(self).__name__}{self.__tensor_flatten__()}"


class Scaled(Wrapper):
    """Its `tanh` and the gradient of that are multiplied by `factor`. It has no `cumsum`."""

    def __new__(cls, data, factor=1):
        return cls.like(data)

    def __init__(self, data, factor=1):
        self.wrapped, self.factor = data, factor

    def __tensor_flatten__(self):
        return ["wrapped"], self.factor

    @staticmethod
    def __tensor_unflatten__(parts, factor, sizes, strides):
        return Scaled(parts["wrapped"], factor)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        Wrapper.dispatches += 1
        if op is torch.ops.aten.cumsum.default:
            raise NotImplementedError("Scaled has no cumsum")
        factor = next(x.factor for x in tree_leaves(args) if isinstance(x, cls))
        out = op(*tree_map_only(cls, lambda x: x.wrapped, args), **(kwargs or {}))
        if op in (torch.ops.aten.tanh.default, torch.ops.aten.tanh_backward.default):
            out = out * factor
        return return_and_correct_aliasing(
            op, args, kwargs or {}, tree_map_only(torch.Tensor, lambda x: cls(x, factor), out)
        )


class Pair(Wrapper):
    """Does everything twice."""

    def __new__(cls, left, right):
        return cls.like(left)

    def __init__(self, left, right):
        self.left, self.right = left, right

    def __tensor_flatten__(self):
        return ["left", "right"], None

    @staticmethod
    def __tensor_unflatten__(parts, metadata, sizes, strides):
        return Pair(**parts)

    @classmethod
    def __torch_dispatch__(cls, op, types, args=(), kwargs=None):
        Wrapper.dispatches += 1
        sides = [
            op(*tree_map_only(cls, lambda x, s=s: getattr(x, s), args), **(kwargs or {}))
            for s in ("left", "right")
        ]
        out = tree_map(lambda a, b: cls(a, b) if isinstance(a, torch.Tensor) else a, *sides)
        return return_and_correct_aliasing(op, args, kwargs or {}, out)


def opened(value):
    """Each wrapper as its type, its size and its parts."""

    def open_one(x):
        if not is_traceable_wrapper_subclass(x):
            return x.detach().contiguous() if isinstance(x, torch.Tensor) else x
        if x.is_nested:
            return opened((x._values, x._offsets))
        names, _ = x.__tensor_flatten__()
        return (
            type(x).__name__,
            list(x.shape),
            getattr(x, "factor", None),
            opened([getattr(x, name) for name in names]),
        )

    return tree_map(open_one, value)


def total(outputs):
    return [(y.values() if y.is_nested else y).sin().sum() for y in tree_leaves(outputs) if y.requires_grad]


class Compared:
    """A call takes a function that makes the arguments, since both sides need their own."""

    def __init__(self, function, fullgraph=True, **settings):
        self.function, self.graphs = function, []
        self.compiled = torch.compile(function, backend=firesteel.backend, fullgraph=fullgraph, **settings)

    def run(self, function, make, backward):
        torch.manual_seed(len(self.graphs))
        args = make()
        outputs = function(*args)
        leaves = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad and x.is_leaf]
        return opened((outputs, args, backward(outputs, leaves) if leaves else None))

    def __call__(self, make, backward=lambda ys, xs: torch.autograd.grad(total(ys), xs, allow_unused=True)):
        with torch.enable_grad():
            expected = self.run(self.function, make, backward)
            with recording() as graphs:
                actual = self.run(self.compiled, make, backward)
        self.graphs += graphs
        assert self.graphs, "nothing was compiled"
        assert_same(actual, expected)
        return self
