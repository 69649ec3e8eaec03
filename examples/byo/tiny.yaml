# Architectures at a size that takes seconds, with nothing to download.
- name: Qwen2 in three ways
  model: hf
  config: {model_type: qwen2}
  size: tiny
  candidate: [sdpa, autocast, checkpoint]

- name: Mistral's own cache
  model: hf
  config: {model_type: mistral}
  size: tiny
  candidate: eager
  checks: [decode]

- name: Llama exported
  model: hf
  config: {model_type: llama}
  size: tiny
  candidate: [export, onnx]
