# First: python examples/server/write_gguf.py model.gguf && llama-server -m model.gguf
model: hf
pretrained: HuggingFaceTB/SmolLM2-135M
dtype: float16
inputs: {text: ["The capital of France is", "def fibonacci(n):"]}
candidate: {name: server, url: "http://127.0.0.1:8080/v1"}
