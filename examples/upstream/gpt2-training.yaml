# graphcore/examples: ten steps of GPT-2 training, with the head split and layers recomputed.
name: Graphcore GPT-2 training
model: gpt2-lm
config:
  n_layer: 4
  n_embd: 256
  n_head: 2
  vocab_size: 20256
  n_positions: 128
  activation_function: gelu
  attn_pdrop: 0
  embd_pdrop: 0
  resid_pdrop: 0
inputs: {batch: 1, seq_len: 128}
candidate: {name: optimized, head_pieces: 2, recompute: true}
mode: train
checks: [{training: {steps: 10, optimizer: adamw, lr: 1e-3}}]
# The upstream test compares only the loss. Everything else is judged as under `auto`.
tolerance: {"*loss": {rtol: 1e-2, atol: 1e-8}}
probes: none
seed: 1234
