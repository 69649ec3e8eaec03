# Published weights against sdpa. Each case needs minutes of one core and several GB.
- name: GPT-2 on sdpa
  model: hf
  pretrained: openai-community/gpt2
  inputs: {text: ["Is the faster implementation still the same model?", "It is."], padding: left}

- name: BERT on sdpa
  model: hf
  pretrained: google-bert/bert-base-uncased
  inputs: {text: ["Is the faster implementation still the same model?", "It is."]}

- name: T5 on sdpa
  model: hf
  pretrained: google-t5/t5-small
  inputs: {text: ["translate English to German: It is the same model.", "summarize: It is."]}

- name: ViT on sdpa
  model: hf
  pretrained: google/vit-base-patch16-224
  inputs: {batch: 1}
