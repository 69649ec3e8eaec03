# A port that kept its library's LayerNorm epsilon. In bfloat16 no fixed tolerance can see this.
model: bert-attention
candidate: {name: fused, config: {layer_norm_eps: 1e-5}}
dtype: bfloat16
