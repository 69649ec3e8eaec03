# A float16 Triton kernel in one layer of a trained model. Its result is about 0.05% too small.
# With no GPU, set TRITON_INTERPRET=1.
model: hf
pretrained: distilbert/distilgpt2
inputs: {text: "The kernel was twice as fast, and the tests still passed, so we shipped it."}
candidate: {python: fused_norm.py:optimize, contract: {dtypes: [float16]}}
dtype: float16
checks: [forward]
