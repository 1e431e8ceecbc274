"""Builds random programs, compares each with eager, and shrinks one that differs to a short script.

python tests/python/fuzz.py [--device cpu] [--first 0] [--count 100] [--peer inductor]
"""

import argparse
import random
import re
import sys
from dataclasses import dataclass, replace

import torch

from oracle import Checked, gradients

LENGTHS = [0, 1, 1, 2, 3, 5, 8, 16, 17, 24, 33, 64, 100, 130, 256, 515, 1024, 2049]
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
    "{x}.to(torch.{dtype})",
    "({x} > 0).to({y}.dtype) * {y}",
    "({x}.to(torch.int8) * 50).to({x}.dtype) % 9",
    "torch.div({x}, 3, rounding_mode='floor')",
    "{x}.expand_as({y}).neg()",
    "{x}.unfold({d}, 2, {n}).sum(-1).to({x}.dtype)",
    "{x}.diagonal({n} - 5, {d}, {e}).unsqueeze({d})",
    "{x}.tril({n} - 4)",
    "{x}.repeat_interleave(2, {d})",
    "{x}.chunk(3, {d})[-1]",
    "{x}.sort(dim={d}, stable=True).values",
    "{x}.any({d}, keepdim=True).to({x}.dtype)",
    "{x}.index_select({d}, torch.arange({n}, device={x}.device) * 7 % {x}.shape[{d}])",
    "{x}[-({y}.flatten()[:{n}].long() % {x}.shape[0])]",
    "{x}.clamp_(-7, 7)",
    "{x}.masked_fill_({y} > 1, {n})",
    "{x}.narrow({d}, 1, {n}).zero_()",
    "{x}.index_add_({d}, torch.zeros({x}.shape[{d}], dtype=torch.long, device={x}.device), {x}.detach() * 0)",
    "{x}.slice_scatter(-{x}.narrow({d}, 0, {n}), {d}, 0, {n})",
    "{x}.copy_({y}.clone().clamp(-5, 5))",
    "{x}.select({d}, 0).neg_().unsqueeze({d})",
]


DTYPES = ["float32", "bfloat16", "int64", "float64"]


@dataclass(frozen=True)
class Program:
    seed: int
    shapes: tuple[tuple[int, ...], ...]
    dtype: str
    steps: tuple[str, ...] = ()
    results: tuple[str, ...] = ()

    @property
    def trains(self):
        return self.seed % 3 == 2

    def source(self):
        """It defines `program` and `inputs`. With gradients the program works on copies, to write to them."""
        copies = ["v0, v1, v2 = v0 * 1, v1 * 1, v2 * 1"] * self.trains
        body = [*copies, *(f"v{k} = {step}" for k, step in enumerate(self.steps, 3) if step)]
        made = f"torch.randint(-3, 4, shape).to(torch.{self.dtype}).requires_grad_({self.trains})"
        return (
            "\n    ".join(
                ["import torch\ndef program(v0, v1, v2):", *body, f"return [{', '.join(self.results)}]"]
            )
            + f"\ntorch.manual_seed({self.seed})\ninputs = [{made} for shape in {self.shapes}]\n"
        )

    def load(self):
        namespace = {"__name__": __name__}
        exec(self.source(), namespace)
        return namespace["program"], namespace["inputs"]

    def is_valid(self):
        try:
            with torch.set_grad_enabled(self.trains):
                program, inputs = self.load()
                gradients(program(*inputs), inputs)
        except (RuntimeError, IndexError, NameError, ZeroDivisionError):
            return False
        return True

    def failure(self, device, **settings):
        program, inputs = self.load()
        torch.compiler.reset()
        try:
            with torch.set_grad_enabled(self.trains):
                Checked(
                    program,
                    device,
                    fallbacks=None,
                    tolerance=1e-4 * self.trains,
                    dynamic=self.seed % 4 == 0,
                    **settings,
                )(*inputs)
        except Exception as error:
            return " ".join(f"{type(error).__name__}: {error}".split())[:300]
        return None

    def smaller(self):
        for k in range(len(self.results)):
            yield replace(self, results=self.results[:k] + self.results[k + 1 :])
        for k, step in reversed(list(enumerate(self.steps))):
            for simpler in dict.fromkeys(["", *re.findall(r"v\d+", step)]) if step else ():
                if simpler != step:
                    yield replace(self, steps=(*self.steps[:k], simpler, *self.steps[k + 1 :]))
        for dim, length in enumerate(self.shapes[0]):
            for shorter in range(length // 2, length)[:1]:
                shapes = (
                    tuple(min(n, shorter) if k == dim else n for k, n in enumerate(x)) for x in self.shapes
                )
                yield replace(self, shapes=tuple(shapes))


def random_program(seed):
    """Steps that eager refuses, or that grow too large, are left out."""
    pick = random.Random(seed)
    shape = [MOST_ELEMENTS]
    while torch.Size(max(n, 1) for n in shape).numel() > MOST_ELEMENTS // 2:
        shape = tuple(pick.choices(LENGTHS, k=pick.randint(1, 4)))
    narrow = tuple(pick.choice([1, length]) for length in shape)
    program = Program(seed, (shape, shape, narrow), "float64" if seed % 3 == 2 else pick.choice(DTYPES))
    values = {f"v{k}": x.detach() for k, x in enumerate(program.load()[1])}
    for _ in range(pick.randint(2, 10)):
        names = list(values)
        dims = {letter: pick.randrange(len(shape)) for letter in "de"}
        dtype = pick.choice(DTYPES[2:] if program.trains else DTYPES)  # a narrow gradient would round
        step = pick.choice(STEPS).format(
            x=pick.choice(names[-3:]), y=pick.choice(names), n=pick.randint(1, 9), dtype=dtype, **dims
        )
        try:
            if (
                eval(step, {"torch": torch}, {k: x.to("meta") for k, x in values.items()}).numel()
                <= MOST_ELEMENTS
            ):
                values[f"v{len(values)}"] = eval(step, {"torch": torch}, values)
                program = replace(program, steps=(*program.steps, step))
        except (RuntimeError, IndexError, ZeroDivisionError):
            continue
    program = replace(program, results=("v0 + 1", list(values)[-1], *pick.sample(list(values), 2)))
    # It may have overwritten what its backward needs.
    return program if program.is_valid() else next((x for x in program.smaller() if x.is_valid()), None)


def shrunk(program, fails):
    while found := next((each for each in program.smaller() if each.is_valid() and fails(each)), None):
        program = found
    return program


def check_program(seed, device):
    """Gives nothing, or a script that shows the failure."""
    program = random_program(seed)
    if program is None or not (failure := program.failure(device)):
        return None
    program = shrunk(program, lambda each: (each.failure(device) or "")[:25] == failure[:25])
    check = f"Checked(program, {device!r}, fallbacks=None, dynamic={seed % 4 == 0})(*inputs)"
    return f"# {program.failure(device)}\n{program.source()}from oracle import Checked\n{check}\n"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=100)
    parser.add_argument("--peer", help="check this backend instead, and shrink nothing")
    options = parser.parse_args()
    failures = 0
    for seed in range(options.first, options.first + options.count):
        if options.peer:
            failure = (program := random_program(seed)) and program.failure(
                options.device, backend=options.peer
            )
        else:
            failure = check_program(seed, options.device)
        if failure:
            failures += 1
            print(failure, flush=True)
    print(f"{options.count} programs, {failures} failed")
    return failures > 0


if __name__ == "__main__":
    sys.exit(main())
