"""Trains two copies of a model on the same batches, one of them compiled, and compares their losses.

python examples/fine_tune.py [language | images] [--steps 200]
"""

import argparse
import copy
import inspect
import time
from collections.abc import Callable

import torch
import torch.nn.functional as F
import transformers as hf
from torch import Tensor, nn

import firesteel

Batch = tuple[Tensor, Tensor]
Task = tuple[nn.Module, Callable[[nn.Module, Tensor], Tensor], Callable[[], Batch]]


def language() -> Task:
    """A pretrained model learns to write the source of argparse."""
    name = "distilbert/distilgpt2"
    model = hf.AutoModelForCausalLM.from_pretrained(
        name, attn_pdrop=0, embd_pdrop=0, resid_pdrop=0, use_cache=False
    )
    text = hf.AutoTokenizer.from_pretrained(name)(
        inspect.getsource(argparse), return_tensors="pt", verbose=False
    ).input_ids[0]

    def draw() -> Batch:
        windows = text[torch.randint(len(text) - 33, (2, 1)) + torch.arange(33)]
        return windows[:, :-1].contiguous(), windows[:, 1:].flatten()

    return model, lambda model, tokens: model(tokens).logits.flatten(0, 1), draw


def images() -> Task:
    """A network with batch norm learns to tell ten patterns apart under noise."""
    layers = [
        part
        for inputs in (3, 16, 16)
        for part in (nn.Conv2d(inputs, 16, 3, 2), nn.BatchNorm2d(16), nn.SiLU())
    ]
    patterns = torch.randn(10, 3, 32, 32)

    def draw() -> Batch:
        labels = torch.randint(10, (32,))
        return patterns[labels] + 2 * torch.randn(32, 3, 32, 32), labels

    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(144, 10)), lambda model, x: model(x), draw


class Trainer:
    def __init__(
        self, model: nn.Module, scores_of: Callable[[nn.Module, Tensor], Tensor], rate: float, compiles: bool
    ) -> None:
        self.model, self.seconds = copy.deepcopy(model).train(), 0.0
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=rate)
        prepare = torch.compile(backend="firesteel") if compiles else lambda fn: fn
        self.loss_of = prepare(lambda x, labels: F.cross_entropy(scores_of(self.model, x), labels))
        self.update = prepare(self.optimizer.step)

    def step(self, batch: Batch) -> float:
        began = time.perf_counter()
        self.optimizer.zero_grad()
        loss = self.loss_of(*batch)
        loss.backward()
        self.update()
        self.seconds += time.perf_counter() - began
        return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", nargs="?", choices=["language", "images"], default="language")
    parser.add_argument("--steps", type=int, default=200)
    options = parser.parse_args()
    torch.manual_seed(0)
    (model, scores_of, draw), rate = (language(), 5e-5) if options.task == "language" else (images(), 1e-3)
    eager, compiled = (Trainer(model, scores_of, rate, compiles) for compiles in (False, True))
    worst = 0.0
    for step in range(options.steps):
        batch = draw()
        expected, actual = eager.step(batch), compiled.step(batch)
        worst = max(worst, abs(actual - expected))
        if step % 40 == 0 or step == options.steps - 1:
            print(f"step {step:3}: eager {expected:.5f}, Firesteel {actual:.5f}", flush=True)
    stats = firesteel.stats()
    print(f"The largest difference was {worst:.1e}.")
    print(f"Eager took {eager.seconds:.1f} s, and Firesteel {compiled.seconds:.1f} s with its compilation.")
    print(f"Untraced graphs: {stats['untraced_graphs']}. Fallbacks: {stats['fallbacks']}")


if __name__ == "__main__":
    main()
