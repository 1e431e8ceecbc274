"""Quantises a pretrained sentence encoder with torchao in two ways, and compiles each."""

import time

import torch
import transformers
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, Int8WeightOnlyConfig, quantize_

import firesteel

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SENTENCES = ["A spark lights the fire.", "Flint and steel start a flame.", "The market closed lower today."]
RECIPES = {"weight-only": Int8WeightOnlyConfig, "dynamic": Int8DynamicActivationInt8WeightConfig}


def load(recipe: str) -> tuple[torch.nn.Module, transformers.BatchEncoding]:
    model = transformers.AutoModel.from_pretrained(MODEL).eval()
    batch = transformers.AutoTokenizer.from_pretrained(MODEL)(SENTENCES, padding=True, return_tensors="pt")
    quantize_(model, RECIPES[recipe](set_inductor_config=False))
    return model, batch


def embeddings(recipe: str) -> dict[str, tuple[torch.Tensor, float]]:
    """For eager and for Firesteel: a unit vector for each sentence, and the seconds of a call."""
    model, batch = load(recipe)
    results = {}
    for name, run in (("eager", model), ("Firesteel", firesteel.compile(model, fullgraph=True))):
        with torch.no_grad():
            run(**batch)
            began = time.perf_counter()
            states = run(**batch).last_hidden_state
            seconds = time.perf_counter() - began
        pooled = (states * batch.attention_mask[..., None]).sum(1)
        results[name] = torch.nn.functional.normalize(pooled), seconds
    return results


if __name__ == "__main__":
    for recipe in RECIPES:
        for name, (vectors, seconds) in embeddings(recipe).items():
            similarity = ", ".join(f"{x:.3f}" for x in vectors[1:] @ vectors[0])
            print(
                f"{recipe:12}{name:10}{seconds * 1e3:6.1f} ms   likeness to the first sentence: {similarity}"
            )
