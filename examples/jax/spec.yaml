# A Flax port of a trained BERT. It needs: pip install flax
model: hf
pretrained: sentence-transformers/all-MiniLM-L6-v2
inputs: {text: ["Is it still the same model?", "Yes."]}
candidate: bert.py:port
effort: quick
