"""Queries, keys, values and masks for attention alone."""

import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.model import Model
from parity.models.sdpa import Inputs
from parity.models.sdpa.backends import Attention, math_attention
from parity.models.tokens import additive, draw_real
from parity.sides.example import Example

_NAMES = ("query", "key", "value")


class SDPAModel(Model):
    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        return Attention(math_attention)

    def example(self, inputs: Inputs) -> Example:
        lead = inputs.query_axes
        key_lead = (*lead[:-1], inputs.kv_heads) if inputs.kv_heads else lead
        args = (
            torch.randn(*lead, inputs.seq_len, inputs.head_dim),
            torch.randn(*key_lead, inputs.keys, inputs.head_dim),
            torch.randn(*key_lead, inputs.keys, inputs.value_dim or inputs.head_dim),
        )
        real_keys = draw_real(lead[0] if lead else 1, inputs.keys, inputs.padding)
        real_keys = real_keys.view(*lead[:1], *[1] * len(lead[1:]), inputs.keys, 1)
        mask, real_queries = _mask(inputs, real_keys.mT)

        # Only what differs from the defaults, so that a kernel with fewer arguments can be called.
        kwargs: dict[str, Any] = {
            "attn_mask": mask,
            "dropout_p": inputs.dropout or None,
            "is_causal": (inputs.causal and mask is None) or None,
            "scale": inputs.scale,
            "enable_gqa": key_lead != lead or None,
        }
        real = {"query": real_queries, "output": real_queries, "key": real_keys, "value": real_keys}
        leading_names = ("batch", *["head"] * len(lead))[: len(lead)]
        return Example(
            args=args,
            kwargs={name: value for name, value in kwargs.items() if value is not None},
            names=_NAMES,
            data=_NAMES,
            queries_and_keys=("query", "key"),
            select=_select,
            real={name: kept for name, kept in real.items() if not kept.all()},
            axes=dict.fromkeys((*_NAMES, "output"), (*leading_names, "position", "feature")),
        )

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        inputs: Inputs = self.case.inputs
        # These probes change the kind of input, so a length just past one block is enough.
        length = min(inputs.seq_len, 160)
        changes: dict[str, dict[str, Any]] = {
            "not causal" if inputs.causal else "causal": {"causal": not inputs.causal},
            "a mask that hides nothing": {"padding": "none", "causal": False, "mask": "float"},
            "a float mask": {"padding": "holes", "mask": "float"},
            "a finite bias in the mask": {"mask": "bias"},
            "more keys than queries": {"key_len": length + 7},
            "more queries than keys": {"key_len": max(1, length // 3)},
            # The shape of a decoding step, for which kernels have a separate code path.
            "one query, many keys": {"seq_len": 1, "key_len": 12},
            "as many positions as features": {"seq_len": min(inputs.head_dim, 160)},
            "a query with no key": {"empty_rows": 1, "mask": "bool", "mask_value": None},
            "a scale of its own": {"scale": 0.7 * inputs.head_dim**-0.5},
        }
        heads = inputs.query_axes[-1] if len(inputs.query_axes) > 1 else 1
        if heads > 1 and not inputs.kv_heads:
            # Two or more key heads where possible: with one, a wrong order of heads cannot show.
            changes["grouped heads"] = {"kv_heads": heads // 2 if heads % 2 == 0 else 1}
        return {label: {"seq_len": length, **change} for label, change in changes.items()}


def _mask(inputs: Inputs, visible: Tensor) -> tuple[Tensor | None, Tensor]:
    """The attention mask for these `visible` keys, and a mask of the queries that are not pads."""
    real_queries = torch.ones(1, 1, dtype=torch.bool)
    if inputs.mask == "auto" and visible.all() and not inputs.empty_rows:
        return None, real_queries
    if inputs.causal:  # torch takes a mask or is_causal, never both.
        visible = visible & torch.ones(inputs.seq_len, inputs.keys, dtype=torch.bool).tril()
        real_queries = visible.any(-1, keepdim=True)
        # Left pads would have no key, and kernels differ on what such a row gives.
        visible = visible | ~real_queries
    if inputs.empty_rows:
        rows = torch.randperm(inputs.seq_len) >= inputs.empty_rows
        visible = visible & rows[:, None]
    if inputs.mask == "bool" or (inputs.mask == "auto" and inputs.mask_value is None):
        return visible, real_queries
    mask = additive(visible, inputs.mask_value or -math.inf)
    if inputs.mask == "bias":
        bias = torch.randn(*inputs.query_axes, inputs.seq_len, inputs.keys)
        mask = torch.where(visible, bias, mask)
    return mask, real_queries


def _select(returned: Any) -> dict[str, Any]:
    return {"output": returned}
