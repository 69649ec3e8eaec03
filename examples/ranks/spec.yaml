model: hf
config: {model_type: llama}
size: tiny
candidate:
  - {python: "parallel.py:ddp", ranks: 2}
  - {python: "parallel.py:fsdp", ranks: 2}
  - {python: "parallel.py:tensor_parallel", ranks: 2}
  - {python: "parallel.py:by_hand", ranks: 2}
