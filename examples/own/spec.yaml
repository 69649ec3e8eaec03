# Passes. With mlp.py:fused_with_a_slip as the candidate, it fails and says why.
name: fused MLP
model: {python: "mlp.py:model"}
config: {width: 32}
inputs: {batch: 2, seq_len: 8}
candidate: {python: "mlp.py:fused"}
matrix: {dtype: [float32, bfloat16]}
