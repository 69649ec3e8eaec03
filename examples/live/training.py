"""Is my training still right with fused attention? It needs: pip install peft"""

import copy
import tempfile

import peft
import transformers

import parity

NAME = "distilbert/distilgpt2"
model = transformers.AutoModelForCausalLM.from_pretrained(
    NAME, attn_implementation="sdpa", n_layer=2, attn_pdrop=0.0, embd_pdrop=0.0, resid_pdrop=0.0
)
model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", fan_in_fan_out=True))
reference = copy.deepcopy(model)
reference.set_attn_implementation("eager")

ids = transformers.AutoTokenizer.from_pretrained(NAME)("Is it still the same model?")["input_ids"]
with tempfile.TemporaryDirectory() as folder:
    settings = transformers.TrainingArguments(
        folder, max_steps=3, per_device_train_batch_size=2, gradient_accumulation_steps=2
    )
    rows = [{"input_ids": ids, "labels": ids}] * 12
    trainer = transformers.Trainer(model, settings, train_dataset=rows)
    with parity.watch(reference, model, calls=[0, 5]) as watched:
        trainer.train()

print(watched.report)
assert watched.report.verdict == "pass"
