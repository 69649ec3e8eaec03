"""The plain `BertAttention`, and hidden states with an additive mask for it."""

import copy
from collections.abc import Mapping
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.models.bert.configuration_bert import BertConfig
from transformers.models.bert.modeling_bert import BertAttention, BertModel

from parity.core.errors import SpecError
from parity.models.attention import output_only
from parity.models.bert_attention import Config, Inputs
from parity.models.tokens import OneArchitecture, additive, draw_real, draw_tokens
from parity.sides.example import Example
from parity.sides.torch.context import Context

_AXES = ("batch", "position", "feature")
# Config keys that the embeddings and earlier layers need, in addition to those of the block.
_ENCODER_KEYS = (
    "vocab_size",
    "intermediate_size",
    "hidden_act",
    "max_position_embeddings",
    "type_vocab_size",
)


class BertAttentionModel(OneArchitecture):
    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        config = self.side_config(overrides)
        if config.layer != self.config.layer or (config.layer and not self.checkpoint):
            raise SpecError.at(
                "config.layer", "It needs `pretrained`, and must be the same for both sides."
            )
        module = _block(_transformers_config(config))
        if self.checkpoint and config.hidden_size == self.config.hidden_size:
            module.load_state_dict(self._encoder.encoder.layer[-1].attention.state_dict())
        return module

    def example(self, inputs: Inputs) -> Example:
        if self.checkpoint:
            hidden, real = self._embedded(inputs)
        else:
            hidden = torch.randn(inputs.batch, inputs.seq_len, self.config.hidden_size)
            real = draw_real(inputs.batch, inputs.seq_len, inputs.padding)
        names = ("hidden_states", "output")
        return Example(
            args=(hidden,),
            kwargs={"attention_mask": _mask(inputs, real)},
            names=("hidden_states",),
            data=("hidden_states",),
            select=output_only,
            real={} if real.all() else dict.fromkeys(names, real[..., None]),
            axes=dict.fromkeys(names, _AXES),
        )

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        return {
            "a mask that hides nothing": {"padding": "none", "mask": "always"},
            "a finite bias in the mask": {"mask": "bias"},
        }

    @cached_property
    def _encoder(self) -> Any:
        """The pretrained model, up to the layer that holds the block."""
        assert self.checkpoint is not None
        stored, layer = self.checkpoint.config, self.config.layer
        if layer >= (count := stored.get("num_hidden_layers", 12)):
            raise SpecError.at("config.layer", f"Got {layer}; the layers are 0 to {count - 1}.")
        keys = {key: stored[key] for key in _ENCODER_KEYS if key in stored}
        config = _transformers_config(self.config, num_hidden_layers=layer + 1, **keys)
        return self.checkpoint.load(BertModel, config, add_pooling_layer=False).eval()

    @torch.no_grad()
    def _embedded(self, inputs: Inputs) -> tuple[Tensor, Tensor]:
        """The hidden states that the pretrained model feeds this block, and their `real` mask."""
        config = self._encoder.config
        ids, real = draw_tokens(
            inputs,
            self.checkpoint,
            vocabulary=config.vocab_size,
            positions=config.max_position_embeddings,
        )
        hidden = self._encoder.embeddings(input_ids=ids)
        mask = additive(real, torch.finfo(torch.float32).min)[:, None, None]
        for layer in self._encoder.encoder.layer[:-1]:
            hidden = output_only(layer(hidden, attention_mask=mask))["output"]
        return hidden, real


def sdpa(module: Any, context: Context) -> nn.Module:
    """Rebuilt on the same weights: transformers 4 picks the attention class in `__init__`."""
    config = copy.deepcopy(module.config)
    config._attn_implementation = "sdpa"
    twin = _block(config)
    twin.load_state_dict(module.state_dict(keep_vars=True), assign=True)
    return twin.train(module.training)


def _block(config: Any) -> nn.Module:
    block = BertAttention(config)
    block.config = config
    return block


def _transformers_config(config: Config, **more: Any) -> Any:
    keys = {**config.model_dump(exclude={"layer"}), **more, "attn_implementation": "eager"}
    return BertConfig(**keys)


def _mask(inputs: Inputs, real: Tensor) -> Tensor | None:
    if inputs.mask == "auto" and real.all():
        return None
    visible = real[:, None, None]
    mask = additive(visible, inputs.mask_value or torch.finfo(torch.float32).min)
    if inputs.mask == "bias":
        batch, length = real.shape
        return torch.where(visible, torch.randn(batch, 1, length, length), mask)
    return mask
