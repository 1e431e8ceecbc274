"""Compares compiled functions with eager."""

import copy

import torch
from torch.utils._pytree import tree_leaves, tree_map

import firesteel
from firesteel._stats import recording

# Relative to each value, and to the largest of them: sums may be reordered, and cancel.
TOLERANCE = {torch.float64: 1e-10, torch.float32: 2e-5, torch.float16: 2e-3, torch.bfloat16: 1.6e-2}


def significant_strides(tensor):
    return [stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True) if size > 1]


def assert_same(actual, expected, tolerance=None):
    """Values, dtypes, shapes and strides."""
    for got, wanted in zip(tree_leaves(actual), tree_leaves(expected), strict=True):
        if not isinstance(wanted, torch.Tensor):
            assert got == wanted
            continue
        relative = TOLERANCE.get(wanted.dtype.to_real(), 0) if tolerance is None else tolerance
        scale = 1.0
        if wanted.is_floating_point() and wanted.numel() and wanted.itemsize > 1:
            scale = max(scale, float(wanted.detach().nan_to_num(0, 0, 0).abs().median()))
        torch.testing.assert_close(got, wanted, rtol=relative, atol=relative * scale, equal_nan=True)
        if wanted.numel():
            assert significant_strides(got) == significant_strides(wanted), (
                f"strides {got.stride()} are not eager's {wanted.stride()} for {wanted.shape}"
            )


def sharing(tensors):
    """Which pairs share a storage, and how far apart they start."""
    live = [x for x in tree_leaves(tensors) if isinstance(x, torch.Tensor) and x.numel()]
    return [
        (i, j, a.data_ptr() - b.data_ptr())
        for i, a in enumerate(live)
        for j, b in enumerate(live[:i])
        if a.untyped_storage().data_ptr() == b.untyped_storage().data_ptr()
    ]


def copied(args, device):
    """A deep copy on `device`, in which tensors keep their strides and what they share."""
    storages = {}

    def copy_leaf(x):
        if isinstance(x, torch.nn.Module):
            return copy.deepcopy(x).to(device)
        if not isinstance(x, torch.Tensor):
            return x
        storage = x.untyped_storage()
        if storage not in storages:
            storages[storage] = storage.clone().to(device=device)
        placed = torch.empty(0, dtype=x.dtype, device=device)
        return placed.set_(storages[storage], x.storage_offset(), x.shape, x.stride()).requires_grad_(
            x.requires_grad
        )

    return tree_map(copy_leaf, args)


def state_of(args):
    return tree_map(lambda x: list(x.buffers()) if isinstance(x, torch.nn.Module) else x, args)


def gradients(outputs, args):
    """Of the arguments and their parameters, for output gradients that are random but always the same."""
    leaves = [
        y for x in tree_leaves(args) for y in (x.parameters() if isinstance(x, torch.nn.Module) else [x])
    ]
    leaves = [x for x in leaves if isinstance(x, torch.Tensor) and x.requires_grad]
    outputs = [y for y in tree_leaves(outputs) if isinstance(y, torch.Tensor) and y.requires_grad]
    generator = torch.Generator().manual_seed(1)
    seeds = [torch.randn(y.shape, generator=generator).to(y) for y in outputs]
    found = torch.autograd.grad(outputs, leaves, seeds, allow_unused=True) if outputs else ()
    return [x if x is None else x.contiguous() for x in found]


def assert_same_gradients(actual, ours, expected, theirs, tolerance=None):
    def needs(outputs):
        return [isinstance(y, torch.Tensor) and y.requires_grad for y in tree_leaves(outputs)]

    assert needs(actual) == needs(expected)
    if torch.is_grad_enabled():
        assert_same(gradients(actual, ours), gradients(expected, theirs), tolerance)


class Checked:
    """Each call asserts that `fn` is compiled whole and acts as eager. `fallbacks=None` allows any."""

    def __init__(
        self,
        fn,
        device,
        *,
        fallbacks=(),
        tolerance=None,
        fullgraph=True,
        dynamic=False,
        dynamic_dims=(),
        backend=firesteel.backend,
        **settings,
    ):
        self.fn, self.device, self.fallbacks, self.tolerance = fn, device, fallbacks, tolerance
        self.compiled = torch.compile(fn, backend=backend, fullgraph=fullgraph, dynamic=dynamic, **settings)
        self.graphs, self.dynamic_dims, self.is_ours = [], dynamic_dims, backend is firesteel.backend

    def __call__(self, *args):
        theirs, ours = copied(args, self.device), copied(args, self.device)
        expected = self.fn(*theirs)
        for dim in self.dynamic_dims:
            torch._dynamo.mark_dynamic(ours[0], dim)
        with recording() as graphs:
            actual = self.compiled(*ours)
        self.graphs += graphs
        assert self.graphs or not self.is_ours, "nothing was compiled"
        assert [graph.untraced for graph in graphs if graph.untraced] == []
        assert self.fallbacks is None or {step.name for step in self.steps("fallback")} == set(self.fallbacks)
        assert_same((actual, state_of(ours)), (expected, state_of(theirs)), self.tolerance)
        assert sharing((actual, ours)) == sharing((expected, theirs))
        assert_same_gradients(actual, ours, expected, theirs, self.tolerance)
        return self

    def steps(self, *kinds):
        return [step for graph in self.graphs for step in graph.steps if not kinds or step.kind in kinds]

    def guards(self):
        return "\n".join(str(graph.why_fixed or graph.variant.guards()) for graph in self.graphs)
