"""Runs the samples of PyTorch's operator database through the backend, against eager.

python tests/python/op_database.py [--device cpu] [--dtypes float32 int64] [--samples 10] [names...]
"""

import argparse
import random
import sys
import warnings

import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import firesteel
from firesteel._stats import recording
from oracle import assert_same, assert_same_gradients

# Their results are unspecified (as for a zero divisor on CUDA), their samples are sparse, or they
# bypass the dispatcher.
UNCOMPARABLE = ("empty", "new_empty", "resize_", "sparse.", "jiterator", "__rmod__")
# The database seeds random ops from Python, which would happen while tracing and not while running.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def as_graph(op, sample):
    """A graph of one call, as Dynamo would give it, with the sample's tensors as its inputs."""
    leaves, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        first, args, kwargs = tree_unflatten([given.get(k, x) for k, x in enumerate(leaves)], structure)
        return tuple(tree_flatten(op(first, *args, **kwargs))[0])

    graph = torch.fx.Graph()
    graph.output(graph.call_function(call, tuple(graph.placeholder(f"x{k}") for k in places)))
    return torch.fx.GraphModule(torch.nn.Module(), graph), [leaves[k] for k in places]


def copy_of(tensor):
    if tensor.layout != torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    copy = tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def check_sample(op, sample):
    """Returns whether generated code ran."""
    graph, inputs = as_graph(op, sample)
    theirs, ours = (tree_map_only(torch.Tensor, copy_of, inputs) for _ in range(2))
    torch.manual_seed(0)
    try:
        expected = graph(*theirs)
    except (RuntimeError, TypeError, ValueError, IndexError):
        return False
    torch.manual_seed(0)
    with recording() as compilations:
        actual = firesteel.backend(graph, ours)(*ours)
    steps = [step.kind for compilation in compilations for step in compilation.steps]
    if any(step.name == "aten::randint.low" for step in compilations[0].steps):
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    elif compilations[0].untraced is None:
        assert_same((tuple(actual), ours), (expected, theirs))
        assert_same_gradients(tuple(actual), ours, expected, theirs)
    return compilations[0].untraced is None and "fallback" not in steps


def check_op(op, device, dtype, count, gradients=False):
    """Returns how many samples ran natively, and the failures."""
    native, failures = 0, []
    if op.name.startswith(UNCOMPARABLE) or dtype not in op.supported_dtypes(device):
        return native, failures
    torch.manual_seed(0)
    # With a whole side cropped, eager's gradient of a replicated edge is not that of its forward.
    gradients = gradients and op.variant_test_name != "replicate_negative"
    gradients = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = list(op.sample_inputs(device, dtype, requires_grad=gradients))
    for number, sample in enumerate(random.Random(0).sample(samples, min(count, len(samples)))):
        try:
            with warnings.catch_warnings(), torch.set_grad_enabled(gradients):
                warnings.simplefilter("ignore")
                native += check_sample(op, sample.noncontiguous() if number % 3 == 2 else sample)
        except Exception as error:
            failures.append(
                f"{op.full_name} {dtype}: {' '.join(str(error).split())[:200]} {sample.summary()}"
            )
    return native, failures


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64", "bool"])
    parser.add_argument("--samples", type=int, default=10, help="the most for each op and dtype")
    parser.add_argument("--gradients", action="store_true")
    options = parser.parse_args()
    passed = failed = 0
    for op in op_db:
        for dtype in options.dtypes if op.name in options.names or not options.names else ():
            native, failures = check_op(
                op, options.device, getattr(torch, dtype), options.samples, options.gradients
            )
            passed, failed = passed + native, failed + len(failures)
            for failure in failures[:2]:
                print(failure, flush=True)
    print(f"{passed} samples ran natively and matched, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
