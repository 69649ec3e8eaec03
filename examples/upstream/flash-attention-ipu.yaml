# graphcore-research/flash-attention-ipu: chunked causal attention against torch's SDPA.
# Its block counts for a head width of 64 (2 x 2 at length 256, 4 x 4 at 1024) are given as sizes.
- &float32
  name: flash-attention-ipu, float32
  model: sdpa
  inputs: {head_dim: 64, causal: true}
  candidate: {name: chunked, query_block: 128, key_block: 128}
  dtype: float32
  tolerance: {atol: 1e-3, rtol: 1e-5}
  probes: none
  seed: 1123581321
  matrix:
    inputs.leading: [[2], [2, 3], [2, 3, 5]]
    inputs.seq_len: [256]

- <<: *float32
  name: flash-attention-ipu, float16
  dtype: float16
  tolerance: {atol: 1e-2, rtol: 1e-2}

- &long
  <<: *float32
  name: flash-attention-ipu, float32, long
  candidate: {name: chunked, query_block: 256, key_block: 256}
  matrix:
    inputs.leading: [[2], [2, 3], [2, 3, 5]]
    inputs.seq_len: [1024]

- <<: *long
  name: flash-attention-ipu, float16, long
  dtype: float16
  tolerance: {atol: 1e-2, rtol: 1e-2}

# One score matrix is 256 MiB, so only the candidate fits.
- name: flash-attention-ipu, memory
  model: sdpa
  inputs: {leading: [16], seq_len: 2048, head_dim: 64, causal: true}
  candidate: {name: chunked, query_block: 256, key_block: 512}
  checks: [{memory: {budget: 200MiB}}]
  probes: none
