"""Finds the fault in a port from nothing but the tensors that the port wrote out."""

import copy
import tempfile

import torch
import transformers
from safetensors.torch import save_file

import parity

NAME = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("My port is wrong somewhere, but where?", return_tensors="pt")["input_ids"]

# This stands for another engine. It has the wrong GELU in one layer, and flattens its tokens.
port, tensors = copy.deepcopy(model), {}
port.transformer.h[3].mlp.act = torch.nn.GELU()
for module in port.modules():
    if not list(module.children()):
        module.register_forward_hook(
            lambda _, __, out: tensors.update({f"node_{len(tensors)}": out.flatten(0, 1).clone()})
        )
with torch.no_grad():
    port(ids)

with tempfile.TemporaryDirectory() as folder:
    save_file(tensors, path := f"{folder}/layers.safetensors")
    report = parity.compare(model, parity.from_dump(path), args=(ids,))
print(report)
assert report.diagnosis.module == "transformer.h.3.mlp.act"
