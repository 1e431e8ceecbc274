"""Runs the samples of PyTorch's operator and module databases through the backend, against eager.

python tests/python/op_database.py [--device cpu] [--dtypes float32 int64] [--samples 10] [names...]
"""

import argparse
import functools
import logging
import random
import sys
import warnings
from collections import Counter

import pytest
import torch
from torch.testing._internal import common_methods_invocations
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.common_modules import module_db
from torch.utils._pytree import tree_flatten, tree_map_only, tree_unflatten

import firesteel
from firesteel._stats import recording
from oracle import assert_same, assert_same_gradients

# Their results are unspecified (as for a zero divisor on CUDA), their samples are sparse, or they
# bypass the dispatcher.
UNCOMPARABLE = ("empty", "new_empty", "resize_", "sparse.", "jiterator", "__rmod__")
# With channels last, eager's kernels misread operands with other strides, or raise.
NEED_PLAIN_LAYOUTS = ("flash_attention_for_cpu", "nll_loss", "_batch_norm_with_update")
PARTS = ["ops", "op-gradients", "errors", "modules", "module-gradients"]
# The database seeds random ops from Python, which would happen while tracing and not while running.
common_methods_invocations.wrapper_set_seed = lambda op, *args, **kwargs: op(*args, **kwargs)


def as_graph(function, arguments):
    """A graph of one call, as Dynamo would give it, with the tensors among the arguments as its inputs."""
    leaves, structure = tree_flatten(arguments)
    places = [k for k, leaf in enumerate(leaves) if isinstance(leaf, torch.Tensor)]

    def call(*tensors):
        given = dict(zip(places, tensors, strict=True))
        args, kwargs = tree_unflatten([given.get(k, x) for k, x in enumerate(leaves)], structure)
        return tuple(tree_flatten(function(*args, **kwargs))[0])

    graph = torch.fx.Graph()
    graph.output(graph.call_function(call, tuple(graph.placeholder(f"x{k}") for k in places)))
    return torch.fx.GraphModule(torch.nn.Module(), graph), [leaves[k] for k in places]


def copy_of(tensor):
    if tensor.layout != torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    copy = tensor.detach().new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())
    return copy.requires_grad_(tensor.requires_grad)


def check_call(function, arguments):
    """Gives how it ran: "native", "fallback", "untraced" or, if eager raises, "raised"."""
    graph, inputs = as_graph(function, arguments)
    theirs, ours = (tree_map_only(torch.Tensor, copy_of, inputs) for _ in range(2))
    torch.manual_seed(0)
    try:
        expected = graph(*theirs)
    except Exception as error:
        with pytest.raises(type(error)) as raised:
            firesteel.backend(graph, ours)(*ours)
        assert not isinstance(raised.value, firesteel.CompileError), raised.value
        return "raised"
    torch.manual_seed(0)
    with recording() as compilations:
        actual = firesteel.backend(graph, ours)(*ours)
    if compilations[0].untraced:
        return "untraced"
    if any(step.name == "aten::randint.low" for step in compilations[0].steps):
        assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    else:
        assert_same((tuple(actual), ours), (expected, theirs))
        assert_same_gradients(tuple(actual), ours, expected, theirs)
    return "fallback" if any(step.kind == "fallback" for step in compilations[0].steps) else "native"


def check_calls(title, calls, gradients):
    """Gives a count for each way of running, and the failures."""
    counts, failures = Counter(), []
    for function, arguments in calls:
        try:
            with warnings.catch_warnings(), torch.set_grad_enabled(gradients):
                warnings.simplefilter("ignore")
                counts[check_call(function, arguments)] += 1
        except (Exception, pytest.fail.Exception) as error:
            shown = tree_map_only(
                torch.Tensor,
                lambda x: f"{x.dtype}{list(x.shape)}{x.stride() if x.layout == torch.strided else ''}",
                arguments,
            )
            failures.append(f"{title}: {' '.join(str(error).split())[:200]} {shown}")
    return counts, failures


def some_of(samples, count):
    samples = list(samples)
    return random.Random(0).sample(samples, min(count, len(samples)))


def arguments_of(sample):
    return (sample.input, *sample.args), sample.kwargs


def with_channels_last(arguments):
    """None if there is no image among them."""

    def is_image(x):
        return isinstance(x, torch.Tensor) and x.layout == torch.strided and x.dim() in (3, 4, 5)

    def moved(x):
        return x.detach().movedim(1, -1).contiguous().movedim(-1, 1).requires_grad_(x.requires_grad)

    leaves, structure = tree_flatten(arguments)
    if not any(is_image(x) and x.dim() > 3 for x in leaves):
        return None
    return tree_unflatten([moved(x) if is_image(x) else x for x in leaves], structure)


def check_op(op, device, dtype, count, gradients=False):
    if op.name.startswith(UNCOMPARABLE) or dtype not in op.supported_dtypes(device):
        return Counter(), []
    torch.manual_seed(0)
    # With a whole side cropped, eager's gradient of a replicated edge is not that of its forward.
    gradients = gradients and op.variant_test_name != "replicate_negative"
    gradients = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    samples = some_of(op.sample_inputs(device, dtype, requires_grad=gradients), count)
    samples[2::3] = [sample.noncontiguous() for sample in samples[2::3]]
    calls = [(op, arguments_of(x)) for x in samples]
    if not op.name.endswith(NEED_PLAIN_LAYOUTS):
        calls += [(op, moved) for _, arguments in calls if (moved := with_channels_last(arguments))]
    return check_calls(f"{op.full_name} {dtype}", calls, gradients)


def check_errors(op, device, count):
    """The samples that must raise. On CUDA some end the process, with a device assert."""
    errors = op.error_inputs(device) if op.error_inputs_func and not op.name.startswith(UNCOMPARABLE) else []
    return check_calls(
        op.full_name, [(op, arguments_of(x.sample_input)) for x in some_of(errors, count)], False
    )


def check_module(info, device, dtype, count, gradients=False):
    def call_of(sample):
        made = sample.constructor_input
        module = info.module_cls(*made.args, **made.kwargs).to(device, dtype).train(gradients)
        module(*sample.forward_input.args, **sample.forward_input.kwargs) if info.is_lazy else None
        state = {
            name: x.detach().requires_grad_(gradients and x.requires_grad)
            for name, x in module.state_dict(keep_vars=True).items()
        }
        arguments = state, sample.forward_input.args, sample.forward_input.kwargs
        return functools.partial(torch.func.functional_call, module), (arguments, {})

    if dtype not in (torch.float32, torch.bfloat16):
        return Counter(), []
    torch.manual_seed(0)
    samples = info.module_inputs_func(
        info, device=device, dtype=dtype, requires_grad=gradients, training=gradients
    )
    calls = [call_of(sample) for sample in some_of(samples, count) if sample.forward_input]
    return check_calls(f"{info.name} {dtype}", calls, gradients)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtypes", nargs="+", default=["float32", "bfloat16", "int64", "bool"])
    parser.add_argument("--samples", type=int, default=10, help="the most for each op and dtype")
    parser.add_argument("--parts", nargs="+", default=PARTS, choices=PARTS)
    options = parser.parse_args()
    logging.disable()
    warnings.simplefilter("ignore")
    ops, modules = (
        [x for x in each if x.name in options.names or not options.names] for each in (op_db, module_db)
    )
    dtypes, failed = [getattr(torch, name) for name in options.dtypes], 0

    def run(check, infos, dtypes, gradients):
        return (
            check(x, options.device, dtype, options.samples, gradients) for x in infos for dtype in dtypes
        )

    parts = {
        "ops": run(check_op, ops, dtypes, False),
        "op-gradients": run(check_op, ops, [torch.float32], True),
        "errors": (check_errors(op, "cpu", 100 * options.samples) for op in ops),
        "modules": run(check_module, modules, dtypes, False),
        "module-gradients": run(check_module, modules, [torch.float32], True),
    }
    for part in options.parts:
        total = Counter()
        for counts, failures in parts[part]:
            total += counts + Counter(failed=len(failures))
            print(*failures[:2], sep="\n", end="\n" * bool(failures), flush=True)
        print(f"{part}: {dict(total)}", flush=True)
        failed += total["failed"]
    return failed > 0


if __name__ == "__main__":
    sys.exit(main())
