"""Python candidates with one fault each, all of a kind that an upstream parity test lets through.

Each group starts with a faithful version, which the faulty ones differ from in that fault alone.
"""

import math
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn

from parity.models.fairseq_mha.fused import FusedAttention
from parity.models.overlapped_io.executor import Executor
from parity.models.overlapped_io.overlapped import OverlappedExecutor


def _variant(kind, **fault):
    return lambda module: kind(module, **fault)


# Attention in blocks, as flash-attention-ipu computes it.


def _blocked(module, *, blocks=(32, 16), hidden=-math.inf, shift=True, fault=None):
    def attention(query, key, value, attn_mask=None, is_causal=False, scale=None, **rest):
        if attn_mask is not None or rest:
            return module(query, key, value, attn_mask, is_causal=is_causal, scale=scale, **rest)
        dtype, (rows, columns) = query.dtype, blocks
        if fault == "assumes contiguous":
            key = key.as_strided(key.shape, key.contiguous().stride())
        wide = torch.promote_types(dtype, torch.float32)
        query, key, value = query.to(wide), key.to(wide), value.to(wide)
        scale = (scale or query.shape[-1] ** -0.5) * (1.0001 if fault == "scale" else 1)
        scores = query @ key.mT * scale
        row, column = torch.arange(scores.shape[-2])[:, None], torch.arange(scores.shape[-1])
        future = column > row
        if fault == "square blocks":  # Right only if the diagonal cuts each block at its corner.
            on_diagonal = column // columns == row // rows * rows // columns
            future = torch.where(
                on_diagonal, column % columns > row % rows, column > row // rows * rows
            )
        if is_causal:
            scores = scores + torch.where(future, hidden, 0).to(wide)
        if fault == "drops the remainder" and len(column) > columns:
            scores = scores.masked_fill(column >= len(column) // columns * columns, -math.inf)
        weights = scores.softmax(-1) if shift else scores.exp() / scores.exp().sum(-1, keepdim=True)
        return (weights @ value).to(dtype)

    return attention


faithful_blocks = _variant(_blocked, blocks=(16, 16), fault="square blocks")
unequal_blocks = _variant(_blocked, fault="square blocks")
no_max_subtraction = _variant(_blocked, shift=False)
finite_causal_mask = _variant(_blocked, hidden=-10000.0)
error_below_atol = _variant(_blocked, fault="scale")
odd_lengths = _variant(_blocked, fault="drops the remainder")
assumes_contiguous = _variant(_blocked, fault="assumes contiguous")


# BERT's attention, as the popxl port computes it.


class Port(nn.Module):
    def __init__(self, module, fault=None):
        super().__init__()
        self.self, self.output, self.fault = module.self, module.output, fault

    def forward(self, hidden_states, attention_mask=None):
        parts, norm, fault = self.self, self.output.LayerNorm, self.fault
        query, key, value = (
            F.linear(hidden_states, layer.weight, layer.bias * (fault != f"no {name} bias"))
            .unflatten(-1, (parts.num_attention_heads, -1))
            .transpose(1, 2)
            for name, layer in (("query", parts.query), ("key", parts.key), ("value", parts.value))
        )
        if fault == "swapped":
            query, key = key, query
        scores = query @ key.mT * (hidden_states if fault == "width" else query).shape[-1] ** -0.5
        if attention_mask is not None:
            scores = scores + (attention_mask.clamp(min=-10) if fault == "mask" else attention_mask)
        weights = scores.softmax(-1) if fault == "dropout" else parts.dropout(scores.softmax(-1))
        merged = (weights @ value).transpose(1, 2).flatten(2)
        summed = self.output.dropout(self.output.dense(merged)) + hidden_states
        weight, bias = norm.weight, norm.bias
        if fault == "norm":  # With the right gradients, so that only the values can show it.
            weight, bias = weight - weight.detach() + 1, bias - bias.detach()
        return F.layer_norm(
            summed, weight.shape, weight, bias, 1e-5 if fault == "eps" else norm.eps
        ), None


faithful_port = _variant(Port)
epsilon = _variant(Port, fault="eps")
norm_weights_ignored = _variant(Port, fault="norm")
mask_of_minus_ten = _variant(Port, fault="mask")
no_key_bias = _variant(Port, fault="no key bias")
no_query_bias = _variant(Port, fault="no query bias")
scaled_by_width = _variant(Port, fault="width")
query_and_key_swapped = _variant(Port, fault="swapped")
no_attention_dropout = _variant(Port, fault="dropout")


def wrong_weight_gradient(module):
    layer = module.self.value if hasattr(module, "self") else module.v_proj
    layer.weight.register_hook(lambda gradient: gradient * 1.01)
    return module


# GPT-2.


def _masked(module, *, ahead):
    """Each token sees `ahead` later ones."""

    def change(attention, args, kwargs):
        mask = kwargs["attention_mask"]
        padding = mask[..., -1:, :]  # The last query's row hides nothing but padding.
        future = torch.ones(mask.shape[-2:], dtype=torch.bool).triu(1 + ahead)
        return args, {
            **kwargs,
            "attention_mask": padding.masked_fill(future, torch.finfo(mask.dtype).min),
        }

    for block in module.transformer.h:
        block.attn.register_forward_pre_hook(change, with_kwargs=True)
    return module


faithful_mask = _variant(_masked, ahead=0)
sees_the_next_token = _variant(_masked, ahead=1)
no_causal_mask = _variant(_masked, ahead=10**6)


def gradients_doubled(module):
    for weight in module.parameters():
        weight.register_hook(lambda gradient: 2 * gradient)
    return module


def head_not_tied(module):
    module.lm_head.weight = nn.Parameter(module.lm_head.weight.detach().clone())
    return module


def loss_of_the_first_row(module):
    whole = module.loss_function
    module.loss_function = lambda logits, labels, **more: whole(logits[:1], labels[:1], **more)
    return module


def cache_ignored(module):
    def forget(module, args, kwargs):
        kept = {k: v for k, v in kwargs.items() if k not in ("cache", "past_key_values")}
        if kept.get("attention_mask") is not None:
            kept["attention_mask"] = kept["attention_mask"][:, -args[0].shape[1] :]
        return args, kept

    module.register_forward_pre_hook(forget, with_kwargs=True)
    return module


# fairseq.

faithful_fused = _variant(FusedAttention)


class _Averaging(FusedAttention):
    def _kernel(self, queries, *rest):
        return super()._kernel(queries * 0, *rest)


class _Dense(FusedAttention):
    def _attend(self, queries, keys, values, mask, first):
        return self._kernel(queries, [keys], [values], mask)


class _KeysCutToQueries(FusedAttention):
    def _kernel(self, queries, keys, values, mask):
        count = queries.shape[2]
        cut = [[each[:, :, :count] for each in part] for part in (keys, values)]
        return super()._kernel(queries, *cut, None if mask is None else mask[..., :count])


class _Forgetful(FusedAttention):
    def _append(self, entry, key, value, padding):
        entry["prev_key_padding_mask"] = None
        super()._append(entry, key, value, padding)


class _KeysReordered(FusedAttention):
    def reorder_incremental_state(self, state, order):
        entry = self._entry(state)
        values = entry["prev_value"]
        super().reorder_incremental_state(state, order)
        entry["prev_value"] = values[torch.arange(len(order)) % len(values)]


class _StaticPaddingLost(FusedAttention):
    def forward(self, *args, incremental_state=None, static_kv=False, **kwargs):
        if static_kv and self._entry(incremental_state):
            self._entry(incremental_state)["prev_key_padding_mask"] = None
        return super().forward(
            *args, incremental_state=incremental_state, static_kv=static_kv, **kwargs
        )


averaging = _variant(_Averaging)
layout_ignored = _variant(_Dense)
keys_cut_to_queries = _variant(_KeysCutToQueries)
padding_history_lost = _variant(_Forgetful)
values_not_reordered = _variant(_KeysReordered)
static_padding_lost = _variant(_StaticPaddingLost)


def wrong_heads_pruned(module):
    module.kept_heads = module.ranked_heads()[-len(module.kept_heads) :]
    return FusedAttention(module)


def gives_nan(module):
    module.register_forward_hook(lambda _, args, returned: (returned[0] * math.nan, None))
    return module


# Overlapped IO.


class _Faulty(OverlappedExecutor):
    def __init__(self, model, schedule, fault):
        super().__init__(model, schedule, buffers=2)
        self.fault = fault

    def transfers(self, source, deliver):
        transfers = super().transfers(source, deliver)
        self.fault(transfers)
        return transfers


def _with_transfers(module, *, fault):
    module.executor = partial(_Faulty, fault=fault)
    return module


def _stale(transfers):
    stage = transfers.inward.stage
    filled = {}

    def refill_late(index, tensors):
        if index != 5:
            filled[index % 2] = stage(index, tensors)
        return filled[index % 2]

    transfers.inward.stage = refill_late


def _swapped(transfers):
    upload, names = transfers.inward.upload, {"0.0": "0.1", "0.1": "0.0"}
    transfers.inward.upload = lambda index, tensors, after: upload(
        index, {names.get(name, name): each for name, each in tensors.items()}, after
    )


def _dropped(transfers):
    unload = transfers._unload
    transfers._unload = lambda index, *rest: None if index == 5 else unload(index, *rest)


def _reordered(transfers):
    batches = list(transfers.source)
    batches[1], batches[2] = batches[2], batches[1]  # Within a step, so the weights end the same.
    transfers.source = iter(batches)


faithful_transfers = _variant(_with_transfers, fault=lambda transfers: None)
stale_buffer = _variant(_with_transfers, fault=_stale)
swapped_buffers = _variant(_with_transfers, fault=_swapped)
dropped_buffer = _variant(_with_transfers, fault=_dropped)
reordered_micro_batches = _variant(_with_transfers, fault=_reordered)


def last_step_skipped(module):
    class Skipping(Executor):
        steps = 0

        def step(self):
            self.steps += 1
            if self.steps < self.schedule.device_iterations:
                super().step()

    module.executor = Skipping
    return module
