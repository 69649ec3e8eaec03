"""Generation with fused attention goes another way in bfloat16. A bug, or rounding?"""

import torch
import transformers

import parity

NAME = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="eager", dtype=torch.bfloat16
)
tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
ids = tokenizer("The faster kernel was", return_tensors="pt")["input_ids"]


def fused_attention(model):
    model.set_attn_implementation("sdpa")


report = parity.compare(model, optimize=fused_attention, args=(ids,), checks=["decode"])
print(report)
assert report.verdict == "pass"
