# Published weights under torch.compile and in ONNX Runtime. The first compile takes minutes.
name: BERT compiled and exported
model: hf
pretrained: google-bert/bert-base-uncased
inputs: {text: ["Is the faster implementation still the same model?", "It is."], labels: none}
candidate: [compile, onnx]
checks: [forward]
probes: [padding]
