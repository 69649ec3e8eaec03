"""Attention kernels. Tensors are (batch, head, position, feature)."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..entries import Sides
from ..unseen.opaque import Array, Result
from .kernels import require, run, wide
from .reports import report

PAGE = 16
WINDOW = 32

#: One program's index into the queries, into the keys and values, and its count of live keys.
Program = tuple[Any, Any, int | None]


def _attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores: Tensor = wide(q) @ wide(k).mT / q.shape[-1] ** 0.5
    return (scores.softmax(-1) @ wide(v)).to(q.dtype)


def _grid(q: Array, k: Array, v: Array, programs: Sequence[Program]) -> Result:
    """Each program attends on its own slices; queries that none covers stay zero."""
    scale = q.shape[-1] ** -0.5
    out = np.zeros((*q.shape[:-1], v.shape[-1]), np.float32)
    saved = []
    for queries, keys, live in programs:
        scores = (q[queries] * scale) @ k[keys].mT
        if live is not None:
            scores[..., live:] = -np.inf
        weights = np.exp(scores - scores.max(-1, keepdims=True, initial=-np.inf))
        weights *= 1 / weights.sum(-1, keepdims=True)
        out[queries] = weights @ v[keys]
        saved.append(weights)

    def backward(dy: Array) -> Sequence[Array]:
        dq, dk, dv = map(np.zeros_like, (q, k, v))
        for (queries, keys, _), p in zip(programs, saved, strict=True):
            dp = dy[queries] @ v[keys].mT
            ds = p * (dp - (p * dp).sum(-1, keepdims=True)) * scale
            dq[queries] = ds @ k[keys]
            dk[keys] += ds.mT @ q[queries]
            dv[keys] += p.mT @ dy[queries]
        return dq, dk, dv

    return [out], backward


def _check(q: Tensor, k: Tensor, v: Tensor, grouped: bool = False) -> None:
    require(q.dim() == k.dim() == v.dim() == 4, "four axes")
    require(k.shape[:3] == v.shape[:3] and len(q) == len(k), "matching batches and lengths")
    require(q.shape[1] % k.shape[1] == 0 if grouped else q.shape[1] == k.shape[1], "matching heads")


def _draw(dtype: torch.dtype, q: tuple[int, ...], kv: tuple[int, ...]) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape).to(dtype) for shape in (q, kv, kv))


def _unused_values(faulty: bool) -> Sides:
    def reference(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        sequences = zip(q, k, v, lengths.tolist(), strict=True)
        return torch.stack([_attention(a, b[:, :n], c[:, :n]) for a, b, c, n in sequences])

    def kernel(q: Array, k: Array, v: Array, lengths: Array) -> Result:
        programs: list[Program] = []
        for row, length in enumerate(lengths.tolist()):
            loaded = -(-length // PAGE) * PAGE if faulty else length
            programs.append((row, np.s_[row, :, :loaded], length))
        return _grid(q, k, v, programs)

    def candidate(q: Tensor, k: Tensor, v: Tensor, lengths: Tensor) -> Tensor:
        _check(q, k, v)
        require(lengths.shape == q.shape[:1] and (lengths >= 0).all(), "one length a sequence")
        return run(kernel, q, k, v, lengths)

    args = _draw(torch.bfloat16, (2, 4, 1, 16), (2, 4, 64, 16))
    return Sides(reference, candidate, (*args, torch.tensor([40, 24])))


def _head_swizzle(faulty: bool) -> Sides:
    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        group = q.shape[1] // k.shape[1]
        keys, values = (wide(x).repeat_interleave(group, 1) for x in (k, v))
        return _attention(q, keys, values)

    def kernel(q: Array, k: Array, v: Array) -> Result:
        heads, group = q.shape[1], q.shape[1] // k.shape[1]
        period = group if faulty else k.shape[1]
        order = {block % period * group + block // period for block in range(heads)}
        programs = [(np.s_[:, h], np.s_[:, h // group], None) for h in sorted(order) if h < heads]
        return _grid(q, k, v, programs)

    def candidate(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _check(q, k, v, grouped=True)
        return run(kernel, q, k, v)

    return Sides(reference, candidate, _draw(torch.bfloat16, (2, 4, 16, 8), (2, 2, 16, 8)))


def _paged_window(faulty: bool) -> Sides:
    def reference(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        return _attention(q, k[..., -WINDOW:, :], v[..., -WINDOW:, :])

    def kernel(q: Array, k: Array, v: Array) -> Result:
        length = k.shape[2]
        unfilled = -length % PAGE
        paged_k, paged_v = (np.pad(x, [(0, 0), (0, 0), (0, unfilled), (0, 0)]) for x in (k, v))
        end = length + unfilled if faulty and length > WINDOW else length
        keys = np.s_[:, :, max(0, end - WINDOW) : end]
        outputs, paged_backward = _grid(q, paged_k, paged_v, [(..., keys, None)])

        def backward(dy: Array) -> Sequence[Array]:
            dq, dk, dv = paged_backward(dy)
            return dq, dk[:, :, :length], dv[:, :, :length]

        return outputs, backward

    def candidate(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        _check(q, k, v)
        return run(kernel, q, k, v)

    return Sides(reference, candidate, _draw(torch.float16, (2, 4, 1, 16), (2, 4, 64, 16)))


def _cached_plan(faulty: bool) -> Sides:
    def reference(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        spans = [np.s_[:, :, a:b] for a, b in pairwise(offsets.tolist())]
        return torch.cat([_attention(q[span], k[span], v[span]) for span in spans], 2)

    planned_for: Tensor | None = None
    bounds: list[int] = []
    plan: list[Program] = []

    def candidate(q: Tensor, k: Tensor, v: Tensor, offsets: Tensor) -> Tensor:
        nonlocal planned_for, bounds, plan
        _check(q, k, v)
        require(offsets.dtype in (torch.int32, torch.int64), "integer offsets")
        if not (offsets is planned_for if faulty else offsets.tolist() == bounds):
            planned_for, bounds = offsets, offsets.tolist()
            plan = [(np.s_[:, :, a:b], np.s_[:, :, a:b], None) for a, b in pairwise(bounds)]
        require(bounds == sorted(bounds), "offsets in order")
        require(bounds[0] == 0 and bounds[-1] == q.shape[2] == k.shape[2], "every token covered")
        return run(lambda a, b, c: _grid(a, b, c, plan), q, k, v)

    args = _draw(torch.bfloat16, (1, 2, 32, 8), (1, 2, 32, 8))
    return Sides(reference, candidate, (*args, torch.tensor([0, 8, 16, 32])))


ENTRIES = (
    *report(
        "unused-cache-values",
        _unused_values,
        source="Dao-AILab/flash-attention#2374",
        fault="decoding masks the scores of unused cache slots but still multiplies their values, "
        "so NaN or inf past a sequence's length, within its last tile of 16, reaches the output.",
        repair="decoding loads no value past a sequence's length.",
    ),
    *report(
        "head-swizzle",
        _head_swizzle,
        source="HazyResearch/HipKittens#22",
        fault="grouped-query attention maps blocks to heads modulo the group size, so some heads "
        "are never computed when that size is neither 1 nor the number of key heads.",
        repair="blocks map to heads modulo the number of key heads.",
    ),
    *report(
        "window-by-pages",
        _paged_window,
        source="vllm-project/vllm#2231",
        fault="a sliding window keeps the last whole pages of the cache, so it attends to unfilled "
        "slots and drops live ones when the length is above 32 and not a multiple of 16.",
        repair="the window ends at the last filled slot.",
    ),
    *report(
        "offsets-cached-by-identity",
        _cached_plan,
        source="fla-org/flash-linear-attention#1274",
        fault="the plan for packed sequences is cached by the identity of the offsets tensor, so "
        "a call after that tensor is refilled in place uses the earlier boundaries.",
        repair="the plan for packed sequences is cached by the values of the offsets.",
    ),
)
