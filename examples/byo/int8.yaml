# It may lose what a textbook quantiser loses, so it needs no tolerance.
name: GPT-2 in int8
model: hf
pretrained: openai-community/gpt2
inputs: {text: "A parity test asks whether a faster implementation is still the same model."}
candidate: {name: int8, exclude: [lm_head]}
effort: quick
