# facebookresearch/fairseq: its other attention tests, and the numbers that they leave unchecked.
- name: fairseq block-sparse, as upstream
  model: fairseq-mha
  config:
    embed_dim: 64
    num_heads: 4
    block_size: 16
    layout: [[1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1], [1, 1, 1, 1]]
  inputs: {batch: 20, seq_len: 64, padding: none}
  candidate: blocksparse
  dtype: float16
  tolerance: {output: {atol: 0.15, rtol: 0.15}, input_grad: {atol: 0.15, rtol: 0.15}}
  probes: none

- name: fairseq block-sparse, with blocks left out
  model: fairseq-mha
  config:
    embed_dim: 64
    num_heads: 4
    block_size: 16
    layout: [[1, 0, 0, 0], [1, 1, 0, 0], [0, 1, 1, 0], [1, 0, 0, 1]]
  inputs: {batch: 20, seq_len: 64}
  candidate: blocksparse

- name: fairseq pruning
  model: fairseq-mha
  config: {embed_dim: 768, num_heads: 12, keep_heads: 8, self_attention: true}
  inputs: {batch: 2, seq_len: 32}
  candidate: [fused, fairseq]

- name: fairseq decoding, with padding history and reordering
  model: fairseq-mha
  config: {self_attention: true}
  inputs: {padding: holes, reorder: resize}
  candidate: [fused, fairseq]
  checks: [decode]

- name: fairseq decoding against static keys
  model: fairseq-mha
  config: {encoder_decoder_attention: true, kdim: 32, vdim: 32}
  inputs: {key_len: 17, static_kv: true, reorder: resize}
  candidate: [fused, fairseq]
  checks: [decode]
