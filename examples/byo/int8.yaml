# A candidate that is inexact on purpose needs a budget.
name: GPT-2 in int8
model: hf
pretrained: openai-community/gpt2
inputs: {text: "A parity test asks whether a faster implementation is still the same model."}
candidate: {name: int8, exclude: [lm_head]}
tolerance: {min_snr_db: 20, max_kl: 0.05, min_top1: 0.8}
