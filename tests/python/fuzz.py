"""Builds random programs, and compares each with eager.

python tests/python/fuzz.py [--device cpu] [--first 0] [--count 100]
"""

import argparse
import random
import sys

import torch

from oracle import Checked, gradients

LENGTHS = [1, 2, 3, 5, 8, 16, 17, 24, 33, 64, 100, 130, 256, 515, 1024, 2049]
MOST_ELEMENTS = 200_000
# Values stay small whole numbers, so that every dtype and every order of summing gives the same bits.
STEPS = [
    "{x} + {y}",
    "torch.maximum({x}, {y} * 2)",
    "torch.where({x} > {y}, {x}, -{y})",
    "({x} - {x}.amax({d}, keepdim=True)).clamp(-9, 9)",
    "({x}.float().sum({d}, keepdim=True) % 5).to({x}.dtype) + {x}",
    "({x}.float().sum({d}, keepdim=True) % 7).to({x}.dtype)",
    "({x}.float().cumsum({d}) % 6).to({x}.dtype)",
    "({x}.argmax({d}, keepdim=True) % 9).to({x}.dtype)",
    "{x}.transpose({d}, {e})",
    "{x}.transpose({d}, {e}).contiguous()",
    "{x}.flip({d})",
    "{x}.roll({n}, {d})",
    "{x}.transpose({d}, 0)[{n} % {x}.shape[{d}] :: 2].transpose({d}, 0)",
    "{x}.reshape({x}.shape[::-1])",
    "torch.cat([{x}, -{x}], {d})",
    "torch.nn.functional.pad({x}, ({n}, 1))",
    "{x}.gather({d}, {x}.long().abs() % {x}.shape[{d}])",
    "({x}.float().scatter_add({d}, {x}.long().abs() % {x}.shape[{d}], {x}.float()) % 4).to({x}.dtype)",
    "(({x}.float() @ {y}.float().mT) % 5).to({x}.dtype)",
    "{x}.clamp_(-7, 7)",
    "{x}.copy_({y}.clone().clamp(-5, 5))",
    "{x}.select({d}, 0).neg_().unsqueeze({d})",
]


def random_program(seed):
    """Gives its source, and its inputs. Steps that eager refuses, or that grow too large, are left out."""
    pick = random.Random(seed)
    generator = torch.Generator().manual_seed(seed)
    shape = [MOST_ELEMENTS + 1]
    while torch.Size(shape).numel() > MOST_ELEMENTS // 2:
        shape = pick.choices(LENGTHS, k=pick.randint(1, 4))
    dtype = pick.choice([torch.float32, torch.bfloat16, torch.int64, torch.float64])
    narrow = [pick.choice([1, length]) for length in shape]
    inputs = [torch.randint(-3, 4, each, generator=generator).to(dtype) for each in (shape, shape, narrow)]
    values = {f"v{k}": x.clone() for k, x in enumerate(inputs)}
    lines = []
    for _ in range(pick.randint(2, 9)):
        names = list(values)
        dims = {letter: pick.randrange(len(shape)) for letter in "de"}
        step = pick.choice(STEPS).format(
            x=pick.choice(names[-3:]), y=pick.choice(names), n=pick.randint(1, 9), **dims
        )
        try:
            if (
                eval(step, {"torch": torch}, {k: x.to("meta") for k, x in values.items()}).numel()
                <= MOST_ELEMENTS
            ):
                values[f"v{len(values)}"] = eval(step, {"torch": torch}, values)
                lines.append(f"v{len(values) - 1} = {step}")
        except (RuntimeError, IndexError):
            continue
    results = ", ".join([list(values)[-1], *pick.sample(list(values), 2)])
    return "\n    ".join(["def program(v0, v1, v2):", *lines, f"return v0 + 1, {results}"]), inputs


def with_gradients(source, inputs):
    """The program works on copies, since it may write to them."""
    head, _, body = source.partition("\n")
    leaves = [x.double().requires_grad_() for x in inputs]
    return f"{head}\n    v0, v1, v2 = v0 * 1, v1 * 1, v2 * 1\n{body}", leaves


def eager_refuses(program, inputs):
    try:
        gradients(program(*inputs), inputs)
    except RuntimeError:  # it has overwritten what its backward needs
        return True
    return False


def check_program(seed, device):
    source, inputs = random_program(seed)
    trains = seed % 3 == 2
    if trains:
        source, inputs = with_gradients(source, inputs)
    namespace = {"torch": torch, "__name__": __name__}
    exec(source, namespace)
    torch.compiler.reset()
    program = namespace["program"]
    try:
        with torch.set_grad_enabled(trains):
            if not (trains and eager_refuses(program, inputs)):
                Checked(program, device, tolerance=1e-4 * trains, dynamic=seed % 4 == 0)(*inputs)
    except Exception as error:
        return (
            f"seed {seed}, {inputs[0].dtype}{[list(x.shape) for x in inputs]}: {str(error)[:300]}\n{source}"
        )
    return None


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    options = parser.parse_args()
    failures = 0
    for seed in range(options.first, options.first + options.count):
        if failure := check_program(seed, options.device):
            failures += 1
            print(failure, flush=True)
    print(f"{options.count} programs, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
