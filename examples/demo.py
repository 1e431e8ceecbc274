"""Compiles a pretrained language model, and shows its output and its times beside eager's."""

import statistics
import time
from collections.abc import Callable

import torch
import transformers

import firesteel

MODEL = "distilbert/distilgpt2"
PROMPT = "The best way to start a fire in the woods is"
NEW_TOKENS = 20

Model = Callable[..., transformers.utils.ModelOutput]


def seconds_for(model: Model, tokens: torch.Tensor) -> float:
    began = time.perf_counter()
    model(tokens, use_cache=False).logits[0, -1, 0].item()
    return time.perf_counter() - began


def continuation(model: Model, tokens: torch.Tensor) -> list[int]:
    for _ in range(NEW_TOKENS):
        likeliest = model(tokens, use_cache=False).logits[:, -1:].argmax(-1)
        tokens = torch.cat([tokens, likeliest], dim=1)
    return tokens[0].tolist()


@torch.no_grad()
def main() -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    eager = transformers.AutoModelForCausalLM.from_pretrained(MODEL).eval().to(device)
    compiled = torch.compile(eager, backend="firesteel")
    prompt = tokenizer(PROMPT, return_tensors="pt").input_ids.to(device)

    long_prompt = prompt.repeat(1, 12)
    first_call = seconds_for(compiled, long_prompt)
    own_share = firesteel.stats()["compile_seconds"]
    print(f"{MODEL} on {device}, {long_prompt.shape[1]} tokens")
    print(f"First call: {first_call:.2f} s, of which Firesteel compiled for {own_share:.2f} s")
    for name, model in (("eager", eager), ("firesteel", compiled)):
        step = statistics.median(seconds_for(model, long_prompt) for _ in range(15))
        print(f"{name:10}{step * 1e3:7.1f} ms  {tokenizer.decode(continuation(model, prompt))!r}")
    print(firesteel.stats())


if __name__ == "__main__":
    main()
