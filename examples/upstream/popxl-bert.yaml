# graphcore/examples: the popxl port of BERT's attention against transformers.
# The port's LayerNorm has an epsilon of 1e-5 where BERT's has 1e-12. To see that fail, add
# `config: {layer_norm_eps: 1e-5}` to the candidate and remove `tolerance` and `probes`.
name: popxl BERT attention
model: bert-attention
config: {hidden_size: 64, num_attention_heads: 4}
inputs: {batch: 2, seq_len: 8, padding: holes, mask_value: -1000}
candidate: {name: fused}
tolerance: {atol: 1.5e-4, rtol: 0}  # numpy's "4 decimals"
probes: none
seed: 42
