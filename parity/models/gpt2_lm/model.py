"""The plain `GPT2LMHeadModel`, tokens for it, and decoding through its cache."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import DynamicCache
from transformers.models.gpt2.configuration_gpt2 import GPT2Config
from transformers.models.gpt2.modeling_gpt2 import GPT2Attention, GPT2LMHeadModel

from parity.models.gpt2_lm import Inputs
from parity.models.tokens import (
    OneArchitecture,
    draw_tokens,
    finished_labels,
    model_outputs,
    next_token_labels,
)
from parity.sides.example import Example

# This argument was renamed within transformers 5. A model silently ignores the wrong name.
CACHE = (
    "cache" if "cache" in inspect.signature(GPT2Attention.forward).parameters else "past_key_values"
)
# Unlike any usual length, so that an implementation cannot mistake one axis for the other.
_ENCODER_LENGTH = 11


class GPT2LanguageModel(OneArchitecture):
    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        keys = self.side_config(overrides).model_dump()
        keys.update(
            attn_implementation="eager", use_cache=False, bos_token_id=None, eos_token_id=None
        )
        config = GPT2Config(**keys)
        module: Any = (
            self.checkpoint.load(GPT2LMHeadModel, config)
            if self.checkpoint
            else GPT2LMHeadModel(config)
        )
        # transformers falls back to this loss anyway, but warns unless it is set.
        module.loss_type = "ForCausalLM"
        assert isinstance(module, nn.Module)
        return module

    def cast(self, module: nn.Module, dtype: torch.dtype) -> nn.Module:
        if dtype == torch.float64:
            # This option only computes the scores in float32, and transformers rejects float64.
            for part in module.modules():
                if isinstance(part, GPT2Attention):
                    part.reorder_and_upcast_attn = False
        return super().cast(module, dtype)

    def example(self, inputs: Inputs) -> Example:
        config = self.config
        ids, real = draw_tokens(
            inputs, self.checkpoint, vocabulary=config.vocab_size, positions=config.n_positions
        )
        padded = not real.all()
        labels = finished_labels(next_token_labels(ids, real), uneven=inputs.labels == "uneven")
        kwargs = {
            "attention_mask": real.long() if padded or inputs.mask == "always" else None,
            "labels": None if inputs.labels == "none" else labels,
        }
        data = ["input_ids"]
        if config.add_cross_attention:
            kwargs["encoder_hidden_states"] = torch.randn(len(ids), _ENCODER_LENGTH, config.n_embd)
            data.append("encoder_hidden_states")
        return Example(
            args=(ids,),
            kwargs=kwargs,
            names=("input_ids",),
            data=tuple(data),
            select=_select,
            real={"input_ids": real, "logits": real[..., None]} if padded else {},
            axes={
                "input_ids": ("batch", "position"),
                "logits": ("batch", "position", "vocabulary"),
            },
        )

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        rows = {} if self.case.inputs.batch > 1 and not self.case.inputs.text else {"batch": 2}
        return {
            "a mask that hides nothing": {"padding": "none", "mask": "always"},
            "uneven numbers of ignored labels": {**rows, "labels": "uneven"},
        }

    def decoding(self, example: Example) -> Example:
        return replace(example, kwargs={**example.kwargs, "labels": None})

    def decode(self, module: Callable[..., Any], example: Example, steps: list[int]) -> Any:
        (ids,), kwargs = example.args, dict(self.decoding(example).kwargs)
        mask = kwargs.pop("attention_mask")
        cache, logits = DynamicCache(), []
        for start, end in pairwise([0, *accumulate(steps)]):
            returned = module(
                ids[:, start:end],
                attention_mask=None if mask is None else mask[:, :end],
                use_cache=True,
                **{CACHE: cache},
                **kwargs,
            )
            if (updated := getattr(returned, CACHE, None)) is not None:
                cache = updated
            logits.append(_select(returned)["logits"])
        return {"logits": torch.cat(logits, dim=1)}


def _select(returned: Any) -> dict[str, Any]:
    fields = model_outputs(["logits"], returned)
    return {name: fields[name] for name in ("logits", "loss") if fields.get(name) is not None}
