model: hf
config: {model_type: llama}
size: tiny
checks: [training]
candidate:
  name: eager
  optimizer: {python: "adam.py:MyAdamW"}
