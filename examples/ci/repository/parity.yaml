name: fused layer norm
model: bert-attention
config: {hidden_size: 32, num_attention_heads: 2}
inputs: {batch: 2, seq_len: 8}
candidate: {python: "kernel.py:optimize"}
