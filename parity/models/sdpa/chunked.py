"""Attention a block of scores at a time, in memory linear in the length.

Forward, each block of queries keeps for every row a running maximum, the sum of exp(score -
maximum) and the values weighted likewise; a new block of keys rescales all three. Backward
rebuilds each block's probabilities P from the final maximum and sum, and then

    dV += P^T dO      dS = P * (dO V^T - delta)      dQ += dS K      dK += dS^T Q

where delta = sum(P * dO V^T) = dO . O for each row. The maximum and the sum are saved separately:
the usual maximum + log(sum) rounds the sum away when a huge finite value masks a whole row.

Shapes: G is all leading axes flattened, L and S count queries and keys, D is the head's width.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.models.attention import wide
from parity.models.sdpa import BLOCK
from parity.models.sdpa.backends import Attention
from parity.sides.torch.context import Context


@dataclass(frozen=True, kw_only=True)
class Tiling:
    """How the (L, S) scores are cut, and what is done to each block."""

    leading: torch.Size
    queries: int
    keys: int
    query_block: int
    key_block: int
    causal: bool
    scale: float
    #: Under dropout, the (G, L, S) probabilities that survive, and what they are multiplied by.
    kept: Tensor | None
    gain: float

    def rows(self) -> Iterator[slice]:
        for start in range(0, self.queries, self.query_block):
            yield slice(start, min(start + self.query_block, self.queries))

    def columns(self, rows: slice) -> list[slice]:
        """The blocks of keys that these queries see: under a causal mask, none after the last."""
        end = min(self.keys, rows.stop) if self.causal else self.keys
        return [slice(s, min(s + self.key_block, end)) for s in range(0, end, self.key_block)]

    def scores(
        self, scaled_query: Tensor, key: Tensor, mask: Tensor | None, rows: slice, columns: slice
    ) -> Tensor:
        scores = torch.bmm(scaled_query, key[:, columns].mT)
        if mask is not None:
            part, shaped = _block(mask, rows, columns), self.unflatten(scores)
            shaped.masked_fill_(~part, -math.inf) if part.dtype == torch.bool else shaped.add_(part)
        if self.causal and columns.stop - 1 > rows.start:
            diagonal = rows.start - columns.start
            # Zeroed first, so that a NaN or an infinity in a later key stays out of this row.
            scores.tril_(diagonal).add_(
                scores.new_full(scores.shape[1:], -math.inf).triu_(diagonal + 1)
            )
        return scores

    def drop(self, block: Tensor, rows: slice, columns: slice) -> Tensor:
        return block if self.kept is None else (block * self.kept[:, rows, columns]).mul_(self.gain)

    def unflatten(self, block: Tensor) -> Tensor:
        return block.view(*self.leading, *block.shape[1:])


def _block(mask: Tensor, rows: slice, columns: slice) -> Tensor:
    """The part of a mask over one block. An axis of length one is left to broadcast."""
    mask = mask if mask.shape[-2] == 1 else mask[..., rows, :]
    return mask if mask.shape[-1] == 1 else mask[..., columns]


class ChunkedAttention(torch.autograd.Function):
    """(G, L, D), (G, S, D) and (G, S, Dv) to (G, L, Dv). A row with no key gives zeros."""

    @staticmethod
    def forward(
        ctx: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, tiling: Tiling
    ) -> Tensor:
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        # Finite, so that a row hidden so far gives exp(-inf - lowest) = 0 and not NaN.
        maxima = query.new_full((*query.shape[:2], 1), torch.finfo(query.dtype).min)
        sums = torch.empty_like(maxima)
        for rows in tiling.rows():
            scaled, maximum = query[:, rows] * tiling.scale, maxima[:, rows]
            total, weighted = torch.zeros_like(maximum), output.new_zeros(output[:, rows].shape)
            for columns in tiling.columns(rows):
                scores = tiling.scores(scaled, key, mask, rows, columns)
                raised = torch.maximum(maximum, scores.amax(-1, keepdim=True))
                shrink, maximum = (maximum - raised).exp_(), raised
                weights = scores.sub_(maximum).exp_()
                total.mul_(shrink).add_(weights.sum(-1, keepdim=True))
                weighted.mul_(shrink).baddbmm_(
                    tiling.drop(weights, rows, columns), value[:, columns]
                )
            # The row's largest score adds exp(0), so only a row with no key sums to less than 1.
            maxima[:, rows], sums[:, rows] = maximum, total.clamp_(min=1)
            output[:, rows] = weighted.div_(total)
        ctx.save_for_backward(query, key, value, mask, output, maxima, sums)
        ctx.tiling = tiling
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, d_output: Tensor) -> tuple[Tensor | None, ...]:
        query, key, value, mask, output, maxima, sums = ctx.saved_tensors
        tiling: Tiling = ctx.tiling
        d_query, d_key, d_value = (each.new_zeros(each.shape) for each in (query, key, value))
        d_mask = torch.zeros_like(mask) if ctx.needs_input_grad[3] else None
        for rows in tiling.rows():
            scaled, blocks = query[:, rows] * tiling.scale, tiling.columns(rows)
            # Divide dO by the row's sum once, instead of dividing every block of weights.
            upstream = d_output[:, rows] / sums[:, rows]
            delta = (upstream * output[:, rows]).sum(-1, keepdim=True)
            d_scaled = scaled.new_zeros(scaled.shape)
            for columns in blocks:
                weights = (
                    tiling.scores(scaled, key, mask, rows, columns).sub_(maxima[:, rows]).exp_()
                )
                d_value[:, columns] += tiling.drop(weights, rows, columns).mT @ upstream
                d_weights = tiling.drop(upstream @ value[:, columns].mT, rows, columns)
                if len(blocks) == 1:
                    # One block holds the whole row. This form gives exactly 0 for a one-hot row.
                    delta = (weights * d_weights).sum(-1, keepdim=True).div_(sums[:, rows])
                d_scores = d_weights.sub_(delta).mul_(weights)
                d_scaled.baddbmm_(d_scores, key[:, columns])
                d_key[:, columns] += d_scores.mT @ scaled
                if d_mask is not None:
                    part = _block(d_mask, rows, columns)
                    part += tiling.unflatten(d_scores).sum_to_size(part.shape)
            d_query[:, rows] = d_scaled.mul_(tiling.scale)
        return d_query, d_key, d_value, d_mask, None


def chunked_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
    *,
    query_block: int = BLOCK,
    key_block: int = BLOCK,
) -> Tensor:
    """`F.scaled_dot_product_attention`, computed in float32 or wider whatever the inputs are.

    Dropout keeps one byte for each score, drawn as torch's plain back end draws it on the CPU.
    """
    device, dtype = query.device.type, query.dtype
    if torch.is_autocast_enabled(device) and dtype != torch.float64:
        dtype = torch.get_autocast_dtype(device)
    query, key, value = (each.to(wide(dtype)) for each in (query, key, value))
    if enable_gqa:
        key, value = (_for_each_head(each, query.shape[-3]) for each in (key, value))
    leading = torch.broadcast_shapes(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    size = (leading.numel(), query.shape[-2], key.shape[-2])
    if attn_mask is not None:
        attn_mask = _checked_mask(attn_mask, (*leading, *size[1:]), query.dtype)
    kept = query.new_empty(size, dtype=torch.bool).bernoulli_(1 - dropout_p) if dropout_p else None
    tiling = Tiling(
        leading=leading,
        queries=size[1],
        keys=size[2],
        query_block=query_block,
        key_block=key_block,
        causal=is_causal,
        scale=query.shape[-1] ** -0.5 if scale is None else scale,
        kept=kept,
        gain=1 / (1 - dropout_p) if dropout_p < 1 else 0.0,
    )
    flat = [t.expand(*leading, -1, -1).reshape(size[0], *t.shape[-2:]) for t in (query, key, value)]
    with torch.autocast(device, enabled=False):
        output = ChunkedAttention.apply(*flat, attn_mask, tiling)  # type: ignore[no-untyped-call]
    return tiling.unflatten(output).to(dtype)


def _for_each_head(shared: Tensor, heads: int) -> Tensor:
    if heads % shared.shape[-3]:
        raise ValueError(
            f"{shared.shape[-3]} key or value heads do not divide {heads} query heads."
        )
    return shared.repeat_interleave(heads // shared.shape[-3], dim=-3)


def _checked_mask(mask: Tensor, scores: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    if mask.dtype != torch.bool and not mask.is_floating_point():
        raise TypeError(f"attn_mask is {mask.dtype}. It must be boolean or floating point.")
    mask.expand(scores)  # Raises for a mask of another size, which slicing would let through.
    # Widen a trainable bias, because its gradient is summed over many blocks.
    return torch.atleast_2d(mask.to(dtype) if mask.requires_grad else mask)  # type: ignore[no-any-return]


def build(module: nn.Module, context: Context) -> nn.Module:
    kernel = partial(chunked_attention, **context.options.model_dump())
    return Attention(kernel).train(module.training)
