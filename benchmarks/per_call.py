"""What a call costs beside its kernels: a 12-layer model so narrow that they take next to nothing.

python benchmarks/per_call.py
"""

import copy
import timeit

import torch
import transformers as hf
from torchao.quantization import Int8WeightOnlyConfig, quantize_

import firesteel
from workloads import FirstOutput, tokens

COMPILERS = {
    "torch.compile": lambda model, dynamic: torch.compile(model, backend="firesteel", dynamic=dynamic),
    "firesteel.compile": lambda model, dynamic: firesteel.compile(model, dynamic=dynamic),
}

if __name__ == "__main__":
    config = hf.BertConfig(hidden_size=16, intermediate_size=16, num_attention_heads=2)
    plain, x = FirstOutput(hf.BertModel(config), "input_ids").eval(), tokens(2, 3)
    quantize_(quantized := copy.deepcopy(plain), Int8WeightOnlyConfig(set_inductor_config=False))
    for case, model, dynamic in (
        ("static", plain, False),
        ("dynamic", plain, True),
        ("int8", quantized, False),
    ):
        for name, compiler in COMPILERS.items():
            torch.compiler.reset()
            compiled = compiler(model, dynamic)
            with torch.no_grad():
                seconds = min(timeit.repeat(lambda run=compiled: run(x), number=100, repeat=10)) / 100
            print(f"{case:10}{name:20}{seconds * 1e6:6.0f} us")
