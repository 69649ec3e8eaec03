"""Feeds an example through an incremental state, as fairseq's decoder and beam search do."""

import math
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import Refusal
from parity.sides.example import Example


def causal_mask(query: Tensor, first: int = 0) -> Tensor:
    """For queries after `first` cached keys. It is additive, which every implementation accepts."""
    return query.new_full((len(query), first + len(query)), -math.inf).triu(first + 1)


def decode(
    module: Callable[..., Any], example: Example, steps: list[int], *, static: bool, reorder: str
) -> Tensor:
    """The steps' outputs, joined. Batch rows and the cache are reordered between steps."""
    query, padding = example.args[0], example.kwargs["key_padding_mask"]
    move = getattr(module, "reorder_incremental_state", None)
    if reorder == "auto":
        reorder = "resize" if move else "none"
    if reorder != "none" and move is None:
        raise Refusal("It has no reorder_incremental_state. Set inputs.reorder to none.")

    state: dict[str, Any] = {}
    batch, outputs = query.shape[1], []
    rows = list(range(batch))
    for step, (start, end) in enumerate(pairwise([0, *accumulate(steps)])):
        if step and move and reorder != "none":
            before, rows = rows, _rows(batch, step, repeat=reorder == "resize")
            move(state, torch.tensor([before.index(row) for row in rows], device=query.device))
        span = slice(None) if static else slice(start, end)
        queries = query[start:end, rows]
        # Pass static keys only in the first step, so that later steps must use the cache.
        key, value = (None if static and step else each[span, rows] for each in example.args[1:])
        hidden = None if padding is None else padding[rows, span]
        returned = module(
            queries,
            key,
            value,
            # Only steps that hold a pad come with a mask, so the cache has to fill in the others.
            key_padding_mask=hidden if hidden is not None and hidden.any() else None,
            incremental_state=state,
            need_weights=False,
            static_kv=static,
            attn_mask=None if static or len(queries) == 1 else causal_mask(queries, start),
        )
        output = example.select(returned)["output"]
        outputs.append(output[:, [rows.index(row) for row in range(batch)]])
    return torch.cat(outputs)


def _rows(batch: int, step: int, *, repeat: bool) -> list[int]:
    """The example's rows in this step's order; with `repeat`, every other step has one twice."""
    count = batch + (step % 2 if repeat else 0)
    return [(row + step) % batch for row in range(count)]
