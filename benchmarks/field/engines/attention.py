"""Packed, split and float8 attention, in torch code that acts as a kernel does."""

import torch
from torch import Tensor

from .build import (
    FP8,
    Args,
    attend,
    bf16,
    cdiv,
    fp16,
    lengths_up_to,
    need_16_bits,
    offsets,
    pair,
    within,
)


def _scores(q: Tensor, k: Tensor, scale: float) -> Tensor:
    """(key heads, group, queries, keys), in float32."""
    grouped = q.float().unflatten(1, (k.shape[1], -1))
    return torch.einsum("qhgd,khd->hgqk", grouped, k.float()) * scale


def _mix(p: Tensor, v: Tensor) -> Tensor:
    return torch.einsum("hgqk,khd->qhgd", p, v.float()).flatten(1, 2)


@torch.no_grad()
def varlen(
    fault: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Tensor:
    need_16_bits(q, k, v)
    counts, lengths = cu_seqlens_q.diff(), cu_seqlens_k.diff()
    assert k.shape == v.shape and counts.shape == lengths.shape and (counts <= lengths).all()
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q) and cu_seqlens_k[-1] <= len(k)
    assert within(counts, 0, max_seqlen_q + 1) and within(lengths, 0, max_seqlen_k + 1)
    out = q.new_empty(q.shape)
    for i, (count, length) in enumerate(zip(counts.tolist(), lengths.tolist(), strict=True)):
        q0, k0 = int(cu_seqlens_q[i]), int(cu_seqlens_k[i])
        for begin in range(0, count, 8):
            end = min(begin + 8, count)
            position = torch.arange(begin, end) + length - count
            stop = end + length - count
            if fault:
                stop = min(stop, cdiv(end, 16) * 16)
            scores = _scores(q[q0 + begin : q0 + end], k[k0 : k0 + stop], q.shape[-1] ** -0.5)
            p = scores.masked_fill(torch.arange(stop) > position[:, None], -torch.inf).softmax(-1)
            out[q0 + begin : q0 + end] = _mix(p.to(v.dtype).float(), v[k0 : k0 + stop])
    return out


def plain_varlen(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int,
    max_seqlen_k: int,
) -> Tensor:
    qs, ks, rows = cu_seqlens_q.tolist(), cu_seqlens_k.tolist(), []
    for i in range(len(qs) - 1):
        keys = slice(ks[i], ks[i + 1])
        rows.append(attend(q[qs[i] : qs[i + 1]], k[keys], v[keys], q.shape[-1] ** -0.5))
    return torch.cat(rows)


def varlen_inputs() -> Args:
    counts, lengths = torch.tensor([1, 9, 4]), torch.tensor([13, 9, 19])
    return (
        bf16(14, 4, 16),
        bf16(41, 2, 16),
        bf16(41, 2, 16),
        offsets(counts),
        offsets(lengths),
        9,
        19,
    )


@torch.no_grad()
def split_decode(
    fault: bool,
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    o: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
    splits: int = 4,
) -> None:
    need_16_bits(q, k_buffer, v_buffer, o)
    assert len(kv_indptr) == len(q) + 1 and splits > 0
    assert (kv_indptr.diff() > 0).all() and within(kv_indices, 0, len(k_buffer))
    for i in range(len(q)):
        slots = kv_indices[int(kv_indptr[i]) : int(kv_indptr[i + 1])].long()
        step = max(len(slots) // splits, 1) if fault else cdiv(len(slots), splits)
        parts, sums = [], []
        for chunk in slots.split(step)[:splits]:
            scores = _scores(q[i : i + 1], k_buffer[chunk], sm_scale)
            parts.append(_mix(scores.softmax(-1), v_buffer[chunk])[0])
            sums.append(scores.logsumexp(-1).flatten())
        o[i] = (torch.stack(sums).softmax(0)[..., None] * torch.stack(parts)).sum(0)


def plain_split_decode(
    q: Tensor,
    k_buffer: Tensor,
    v_buffer: Tensor,
    kv_indptr: Tensor,
    kv_indices: Tensor,
    sm_scale: float,
) -> Tensor:
    starts, rows = kv_indptr.tolist(), []
    for i in range(len(q)):
        slots = kv_indices[starts[i] : starts[i + 1]].long()
        rows.append(attend(q[i : i + 1], k_buffer[slots], v_buffer[slots], sm_scale))
    return torch.cat(rows)


def split_inputs(batch: int = 2, length: int = 16, kv_heads: int = 2, group: int = 2) -> Args:
    pool = batch * length + 5
    k, v = bf16(pool, kv_heads, 24), bf16(pool, kv_heads, 16)
    slots = torch.randperm(pool)[: batch * length].int()
    starts = offsets(torch.full((batch,), length))
    return bf16(batch, kv_heads * group, 24), k, v, starts, slots, 24**-0.5


@torch.no_grad()
def fp8_decode(
    fault: bool,
    q: Tensor,
    kv_cache: Tensor,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    k_scale: float,
    v_scale: float,
) -> Tensor:
    need_16_bits(q)
    page = kv_cache.shape[2]
    assert kv_cache.dtype == FP8 and len(q) == len(last_page_len) == len(indptr) - 1
    assert within(last_page_len, 1, page + 1) and within(indices, 0, len(kv_cache))
    assert (indptr.diff() > 0).all()
    out = q.new_empty(q.shape)
    for i in range(len(q)):
        pages = [kv_cache[n].float() for n in indices[int(indptr[i]) : int(indptr[i + 1])].tolist()]
        last = int(last_page_len[i])
        pages[-1] = pages[-1][:, : last % page if fault else last]
        k, v = torch.cat(pages, 1)
        p = _scores(q[i : i + 1], k, k_scale * q.shape[-1] ** -0.5).softmax(-1)
        out[i] = _mix(p, v)[0] * v_scale
    return out


def plain_fp8_decode(
    q: Tensor,
    kv_cache: Tensor,
    indptr: Tensor,
    indices: Tensor,
    last_page_len: Tensor,
    k_scale: float,
    v_scale: float,
) -> Tensor:
    cache, starts, rows = kv_cache.to(q.dtype), indptr.tolist(), []
    for i, last in enumerate(last_page_len.tolist()):
        pages = cache[indices[starts[i] : starts[i + 1]].long()]
        length = (len(pages) - 1) * cache.shape[2] + last
        k, v = pages.transpose(0, 1).flatten(1, 2)[:, :length]
        rows.append(attend(q[i : i + 1], k * k_scale, v * v_scale, q.shape[-1] ** -0.5))
    return torch.cat(rows)


def fp8_inputs(batch: int = 3, longest: int = 27, page: int = 8) -> Args:
    lengths = lengths_up_to(batch, longest)
    starts = offsets((lengths + page - 1) // page)
    used = int(starts[-1])
    cache = (torch.randn(used + 2, 2, page, 2, 16) * 40).to(FP8)
    indices = torch.randperm(used + 2)[:used].int()
    return fp16(batch, 4, 16), cache, starts, indices, (lengths - 1) % page + 1, 0.02, 0.03


ENTRIES = [
    *pair(
        "packed-prefill",
        "Packed causal attention with fewer queries than keys, after FlashInfer's "
        "test_batch_prefill_with_ragged_kv_cache.",
        (
            "early-stop",
            "the loop over tiles of 16 keys ends at the query's index, without the prefix.",
        ),
        plain_varlen,
        varlen,
        varlen_inputs,
    ),
    *pair(
        "split-decode",
        "Decoding with the keys split four ways, after SGLang's test_grouped_decode_attention.",
        ("lost-tail", "the size of a split is rounded down, so the last keys are never read."),
        plain_split_decode,
        split_decode,
        split_inputs,
        sizes=True,
        contract={"outputs": ["o"]},
    ),
    *pair(
        "fp8-cache-decode",
        "Decoding from float8 pages, after FlashInfer's "
        "test_batch_decode_with_paged_kv_cache_fp8_calibration_scale.",
        ("full-page", "the last page's length is taken modulo the page size: a full one is lost."),
        plain_fp8_decode,
        fp8_decode,
        fp8_inputs,
        sizes=True,
        vary={"page": [1, 8, 16]},
    ),
]
