"""PEFT's merges, and the faster paths of transformers."""

import copy
from functools import partial
from typing import Any

import torch
from torch import nn

from benchmarks.field.entries import Sides
from benchmarks.field.libraries.building import (
    BFLOAT16,
    FLOAT32,
    entries,
    randn,
    with_weights_of,
)


def _llama(dtype: torch.dtype, attention: str = "eager") -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        use_cache=False,
        attn_implementation=attention,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _lora_merge(dtype: torch.dtype, scale_error: float = 1.0) -> Sides:
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    reference: Any = get_peft_model(_llama(dtype), config, autocast_adapter_dtype=False).eval()
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    unmerged = copy.deepcopy(reference)
    for module in unmerged.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(scale_error)
    tokens = torch.randint(256, (2, 24))
    return Sides(reference, unmerged.merge_and_unload().eval(), kwargs={"input_ids": tokens})


def _sdpa(dtype: torch.dtype) -> Sides:
    reference = _llama(dtype)
    candidate = with_weights_of(reference, _llama(dtype, "sdpa"))
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, 17:] = 0
    inputs = {"input_ids": torch.randint(256, (2, 24)), "attention_mask": mask}
    return Sides(reference, candidate, kwargs=inputs)


def _experts(dtype: torch.dtype, implementation: str) -> Sides:
    from transformers import AutoConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    def block(experts: str) -> nn.Module:
        config = AutoConfig.for_model(
            "mixtral", hidden_size=64, intermediate_size=128, experts_implementation=experts
        )
        return MixtralSparseMoeBlock(config)

    reference = block("eager")
    for parameter in reference.parameters():
        nn.init.normal_(parameter, std=0.1)
    candidate = with_weights_of(reference.to(dtype).eval(), block(implementation))
    return Sides(reference, candidate, (randn(2, 24, 64, dtype=dtype),))


ENTRIES = (
    *entries("lora-merge", "Adapters merged into a Llama.", _lora_merge, FLOAT32, BFLOAT16),
    *entries(
        "lora-merge-wrong-scale",
        "Adapters merged with a scale that is 5% too large.",
        partial(_lora_merge, scale_error=1.05),
        FLOAT32,
        BFLOAT16,
        fault=True,
        module="base_model.model.model.layers",
    ),
    *entries("sdpa", "A Llama with SDPA, on a padded batch.", _sdpa, FLOAT32, BFLOAT16),
    *entries(
        "grouped-experts",
        "Mixtral's experts as grouped products.",
        partial(_experts, implementation="grouped_mm"),
        FLOAT32,
        BFLOAT16,
    ),
    *entries(
        "batched-experts",
        "Mixtral's experts as batched products.",
        partial(_experts, implementation="batched_mm"),
        BFLOAT16,
    ),
)
