"""The plain module, and queries, keys and masks of every dtype for it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.model import Model
from parity.core.errors import Refusal, SpecError
from parity.models.attention import output_only
from parity.models.fairseq_mha import Config, Inputs
from parity.models.fairseq_mha.plain import MultiheadAttention, block_layout
from parity.models.tokens import additive, draw_real
from parity.sides.example import Example
from parity.spec.cases import Case
from parity.spec.resolve import resolve_config

_NAMES = ("query", "key", "value")
_FLAGS = {"auto": torch.bool, "bool": torch.bool, "uint8": torch.uint8, "float": torch.float32}


class FairseqAttentionModel(Model):
    def __init__(self, case: Case) -> None:
        super().__init__(case)
        self.config: Config = case.config
        cross, static = self.config.encoder_decoder_attention, case.inputs.static_kv
        if static and not cross:
            raise SpecError.at("inputs.static_kv", "It needs config.encoder_decoder_attention.")
        self.static: bool = cross if static is None else static
        if "decode" in case.checks and not self.static and case.inputs.keys != case.inputs.seq_len:
            raise SpecError.at(
                "inputs.key_len",
                "Decoding adds a key with each query. Leave it out, or decode against static "
                "keys with config.encoder_decoder_attention.",
            )

    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        case = self.case
        return MultiheadAttention(resolve_config(case.family, case.spec, overrides, "config"))

    def example(self, inputs: Inputs) -> Example:
        config = self.config
        self._check(inputs)
        query = key = value = torch.randn(inputs.seq_len, inputs.batch, config.embed_dim)
        if not config.self_attention:
            key = value = torch.randn(inputs.keys, inputs.batch, config.key_width)
            if not config.encoder_decoder_attention:
                value = torch.randn(inputs.keys, inputs.batch, config.value_width)

        kind = inputs.key_padding_mask
        real_keys = draw_real(
            inputs.batch, inputs.keys, "none" if kind == "none" else inputs.padding
        )
        unmasked = kind == "none" or (kind == "auto" and real_keys.all())
        kwargs = {
            "key_padding_mask": None if unmasked else (~real_keys).to(_FLAGS[kind]),
            "need_weights": inputs.need_weights or inputs.need_head_weights,
            "attn_mask": _attn_mask(inputs, real_keys),
        }
        if inputs.need_head_weights:
            kwargs["need_head_weights"] = True
        heads = ("head",) if inputs.need_head_weights else ()
        example = Example(
            args=(query, key, value),
            kwargs=kwargs,
            names=_NAMES,
            data=_NAMES,
            select=_with_weights if kwargs["need_weights"] else output_only,
            axes={
                **dict.fromkeys((*_NAMES, "output"), ("position", "batch", "feature")),
                "weights": (*heads, "batch", "position", "feature"),
            },
        )
        return self._with_padding(example, causal=inputs.causal)

    def vary(self, changes: Mapping[str, Any]) -> Any:
        unmasked = self.case.inputs.key_padding_mask == "none"
        if unmasked and changes.get("padding", "none") != "none":
            changes = {"key_padding_mask": "auto", **changes}
        if changes.get("padding") == "left":
            # Under a causal mask left pads have no key, and fairseq defines that as NaN.
            changes = {"causal": False, **changes}
        inputs = super().vary(changes)
        self._check(inputs)
        return inputs

    def variations(self) -> Mapping[str, Mapping[str, Any]]:
        found: dict[str, dict[str, Any]] = {
            "a padding mask that hides nothing": {"padding": "none", "key_padding_mask": "bool"},
            "a float attn_mask": {"attn_mask": "float", "causal": False},
            "a boolean attn_mask": {"attn_mask": "bool", "causal": False},
            "a finite bias as attn_mask": {"attn_mask": "bias", "causal": False},
            "causal": {"attn_mask": "float", "causal": True, "padding": "right"},
        }
        if not self.config.self_attention:
            found["more keys than queries"] = {"key_len": self.case.inputs.seq_len + 5}
            found["one query, many keys"] = {"seq_len": 1, "key_len": 12, "causal": False}
        sides = {self.case.reference.label, self.case.candidate.label}
        if "fairseq-manual" in sides or ("fairseq" in sides and self.config.keep_heads):
            del found["a boolean attn_mask"]
            note = (
                "fairseq's own arithmetic is only meant for an additive attn_mask, and is wrong on "
                "a boolean one. The probes pass none; set inputs.attn_mask to bool to see it."
            )
            self.notes += [] if note in self.notes else [note]
        return found

    def decoding(self, example: Example) -> Example:
        mask = None if self.static else _causal_mask(example.args[0])
        padding = example.kwargs["key_padding_mask"]
        if padding is not None:  # Boolean is the only dtype that every implementation reads right.
            padding = padding != 0
        kwargs = {"key_padding_mask": padding, "need_weights": False, "attn_mask": mask}
        full = replace(example, kwargs=kwargs, select=output_only)
        return self._with_padding(full, causal=not self.static)

    def decode(self, module: Callable[..., Any], example: Example, steps: list[int]) -> Any:
        """As fairseq's beam search does, this reorders the rows and the cache between steps."""
        query, padding, static = example.args[0], example.kwargs["key_padding_mask"], self.static
        reorder, move = self.case.inputs.reorder, getattr(module, "reorder_incremental_state", None)
        if reorder not in ("auto", "none") and move is None:
            raise Refusal("It has no reorder_incremental_state. Set inputs.reorder to none.")
        state: dict[str, Any] = {}
        batch, outputs = query.shape[1], []
        rows = list(range(batch))
        for step, (start, end) in enumerate(pairwise([0, *accumulate(steps)])):
            if step and move and reorder != "none":
                # Rotate the rows. Unless they are only shuffled, every other step has one twice.
                count = batch + (0 if reorder == "shuffle" else step % 2)
                before, rows = rows, [(row + step) % batch for row in range(count)]
                move(state, torch.tensor([before.index(row) for row in rows], device=query.device))
            span, queries = slice(None) if static else slice(start, end), query[start:end, rows]
            hidden = None if padding is None else padding[rows, span]
            returned = module(
                queries,
                # Pass static keys only in the first step, so that later steps must use the cache.
                *(None if static and step else each[span, rows] for each in example.args[1:]),
                # Only steps that hold a pad get a mask, so the cache has to fill in the others.
                key_padding_mask=hidden if hidden is not None and hidden.any() else None,
                incremental_state=state,
                need_weights=False,
                static_kv=static,
                attn_mask=None if static or len(queries) == 1 else _causal_mask(queries, start),
            )
            outputs.append(output_only(returned)["output"][:, [*map(rows.index, range(batch))]])
        # Zero the left pads: they see no key, so fairseq returns NaN for them by design.
        output, real = torch.cat(outputs), self.decoding(example).real.get("output")
        return {"output": output if real is None else output.where(real.to(output.device), 0)}

    def _check(self, inputs: Inputs) -> None:
        if self.config.self_attention and inputs.keys != inputs.seq_len:
            raise SpecError.at(
                "inputs.key_len", "With self_attention it must equal seq_len. Leave it out."
            )
        try:
            block_layout(self.config, inputs.seq_len, inputs.keys)
        except Refusal as refusal:
            raise SpecError.at("config.layout", str(refusal)) from None

    def _with_padding(self, example: Example, *, causal: bool) -> Example:
        """Fill in `real`. A query is padding if it is also a padded key, or sees only pads."""
        padding = example.kwargs["key_padding_mask"]
        if padding is None or not padding.any():
            return replace(example, real={})
        keys = (padding == 0).T[..., None]
        real = {"key": keys, "value": keys}
        queries = keys if self.config.self_attention else None
        if queries is None and causal:
            last_seen = torch.arange(len(example.args[0]), device=keys.device).clamp(
                max=len(keys) - 1
            )
            queries = (keys.cumsum(0) > 0)[last_seen]
        if queries is not None and not queries.all():
            real.update(query=queries, output=queries)
            if example.kwargs["need_weights"]:
                real["weights"] = queries.transpose(0, 1)
        return replace(example, real=real)


def _attn_mask(inputs: Inputs, real_keys: Tensor) -> Tensor | None:
    if inputs.attn_mask == "none" and not inputs.causal:
        return None
    visible = torch.ones(inputs.seq_len, inputs.keys, dtype=torch.bool)
    if inputs.causal:
        visible = visible.tril()
    elif inputs.attn_mask != "bias":
        visible = (torch.rand(visible.shape) < 0.5).fill_diagonal_(True)
        # If a query would see only padding, let it see a key that is real in every row.
        stranded = (visible.float() @ real_keys.float().T == 0).any(1)
        visible[stranded, int(real_keys.all(0).int().argmax())] = True
    if inputs.attn_mask in ("bool", "uint8"):
        return (~visible).to(_FLAGS[inputs.attn_mask])
    mask = additive(visible, -math.inf)
    return mask + torch.randn(mask.shape) if inputs.attn_mask == "bias" else mask


def _with_weights(returned: Any) -> dict[str, Any]:
    weights = returned[1] if isinstance(returned, tuple | list) else None
    return output_only(returned) | ({} if weights is None else {"weights": weights})


def _causal_mask(query: Tensor, first: int = 0) -> Tensor:
    """For queries after `first` cached keys. It is additive, which every implementation accepts."""
    return query.new_full((len(query), first + len(query)), -math.inf).triu(first + 1)
