# facebookresearch/fairseq: the 144 cases of its fused (xformers) route against the default one.
name: fairseq attention sweep
model: fairseq-mha
config: {embed_dim: 48, num_heads: 4}
inputs: {seq_len: 64}
candidate: fused
tolerance:
  output: {atol: 1e-6, rtol: 1e-5}
  # Upstream's atol of 1e-8 is for the gradient of the output's norm, which is the output divided
  # by that norm: entries of about 1 / sqrt(64 x 20 x 48) = 0.004. Ours are drawn at size 1.
  input_grad: {atol: 2.5e-6, rtol: 1e-5}
probes: none
matrix:
  inputs.attn_mask: [none, uint8, bool, float]
  inputs.key_padding_mask: [none, uint8, bool]
  config.add_bias_kv: [true, false]
  config.add_zero_attn: [true, false]
  inputs.batch: [20, 41, 97]
