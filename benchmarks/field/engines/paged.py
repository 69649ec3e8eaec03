"""Triton attention over a paged cache, and the merge of two partial results."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .build import (
    Args,
    attend,
    cdiv,
    fp16,
    lengths_up_to,
    need_dense,
    next_power,
    offsets,
    pair,
    within,
)


def _cache(batch: int, longest: int, page: int, heads: int, width: int) -> Args:
    per_row = cdiv(longest, page)
    pages = batch * per_row + 2
    table = torch.randperm(pages)[: batch * per_row].view(batch, per_row).int()
    return fp16(pages, page, heads, width), fp16(pages, page, heads, width), table


def _read(cache: Tensor, pages: Tensor, length: int) -> Tensor:
    return cache[pages[: cdiv(length, cache.shape[1])].long()].flatten(0, 1)[:length]


def _check(out: Tensor, q: Tensor, k: Tensor, v: Tensor, table: Tensor, lengths: Tensor) -> None:
    need_dense(torch.float16, out, q, k, v)
    need_dense(torch.int32, table, lengths)
    assert out.shape == q.shape and k.shape == v.shape and len(table) == len(lengths)
    assert q.shape[2] == k.shape[3] == next_power(q.shape[2]) and q.shape[1] % k.shape[2] == 0
    assert within(table, 0, len(k)) and within(lengths, 1, table.shape[1] * k.shape[1] + 1)


@triton.jit
def _decode(
    out, q, k, v, table, lengths, scale, heads, kv_heads, per_row,
    PAGE: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    row, head = tl.program_id(0), tl.program_id(1)
    d, slot = tl.arange(0, D), tl.arange(0, PAGE)
    query = tl.load(q + (row * heads + head) * D + d).to(tl.float32) * scale
    length = tl.load(lengths + row)
    top, total, acc = float("-inf"), 0.0, tl.zeros([D], tl.float32)
    i = 0
    while i * PAGE < length:
        page = tl.load(table + row * per_row + i)
        live = i * PAGE + slot < length
        at = ((page * PAGE + slot[:, None]) * kv_heads + head // (heads // kv_heads)) * D + d[
            None, :
        ]
        keys = tl.load(k + at, mask=live[:, None], other=0.0).to(tl.float32)
        values = tl.load(v + at, mask=live[:, None] | FAULT, other=0.0).to(tl.float32)
        scores = tl.where(live, tl.sum(keys * query[None, :], 1), float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 0))
        p, fade = tl.exp(scores - new_top), tl.exp(top - new_top)
        total = total * fade + tl.sum(p, 0)
        acc = acc * fade + tl.sum(p[:, None] * values, 0)
        top = new_top
        i += 1
    tl.store(out + (row * heads + head) * D + d, (acc / total).to(tl.float16))


def decode(
    fault: bool,
    out: Tensor,
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
) -> None:
    _check(out, query, key_cache, value_cache, block_tables, seq_lens)
    rows, heads, width = query.shape
    _, page, kv_heads, _ = key_cache.shape
    assert rows == len(seq_lens) and page == next_power(page)
    _decode[rows, heads](
        out, query, key_cache, value_cache, block_tables, seq_lens, scale,
        heads, kv_heads, block_tables.shape[1], page, width, fault,
    )  # fmt: skip


def plain_decode(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    block_tables: Tensor,
    seq_lens: Tensor,
    scale: float,
) -> Tensor:
    rows = []
    for i, length in enumerate(seq_lens.tolist()):
        k, v = (_read(cache, block_tables[i], length) for cache in (key_cache, value_cache))
        rows.append(attend(query[i : i + 1], k, v, scale))
    return torch.cat(rows)


def decode_inputs(batch: int = 2, longest: int = 21, page: int = 16, group: int = 2) -> Args:
    cache = _cache(batch, longest, page, 1, 16)
    return fp16(batch, group, 16), *cache, lengths_up_to(batch, longest), 0.25


@triton.jit
def _unified(
    out, q, k, v, starts, lengths, table, scale, softcap, heads, kv_heads, per_row, page,
    WINDOW: tl.constexpr, CAP: tl.constexpr, D: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    seq, head = tl.program_id(0), tl.program_id(1)
    first = tl.load(starts + seq)
    count, length = tl.load(starts + seq + 1) - first, tl.load(lengths + seq)
    if tl.program_id(2) * TILE >= count:
        return
    rows, d = tl.program_id(2) * TILE + tl.arange(0, TILE), tl.arange(0, D)
    q_at = ((first + rows[:, None]) * heads + head) * D + d[None, :]
    query = tl.load(q + q_at, mask=rows[:, None] < count, other=0.0)
    top = tl.full([TILE], float("-inf"), tl.float32)
    total, acc = tl.zeros([TILE], tl.float32), tl.zeros([TILE, D], tl.float32)
    begin = 0
    while begin < length:
        cols = begin + tl.arange(0, TILE)
        live = cols < length
        slot = (
            tl.load(table + seq * per_row + cols // page, mask=live, other=0) * page + cols % page
        )
        at = (slot[:, None] * kv_heads + head // (heads // kv_heads)) * D + d[None, :]
        scores = tl.dot(query, tl.trans(tl.load(k + at, mask=live[:, None], other=0.0))) * scale
        if CAP:
            scores = softcap * (2 / (1 + tl.exp(-2 * scores / softcap)) - 1)
        behind = (length - count + rows)[:, None] - cols[None, :]
        seen = live[None, :] & (behind >= 0)
        if WINDOW > 0:
            seen = seen & (behind < WINDOW)
        scores = tl.where(seen, scores, float("-inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        shift = tl.where(new_top == float("-inf"), 0.0, new_top)
        p, fade = tl.exp(scores - shift[:, None]), tl.exp(top - shift)
        values = tl.load(v + at, mask=live[:, None], other=0.0)
        total = total * fade + tl.sum(p, 1)
        acc = acc * fade[:, None] + tl.dot(p.to(tl.float16), values)
        top = new_top
        begin += TILE
    total = tl.where(rows < count, total, 1.0)
    tl.store(out + q_at, (acc / total[:, None]).to(tl.float16), mask=rows[:, None] < count)


def unified(
    fault: bool,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> None:
    _check(out, q, k, v, block_table, seqused_k)
    need_dense(torch.int32, cu_seqlens_q)
    counts = cu_seqlens_q.diff()
    assert counts.shape == seqused_k.shape and cu_seqlens_q[0] == 0 and cu_seqlens_q[-1] == len(q)
    assert within(counts, 0, max_seqlen_q + 1) and (counts <= seqused_k).all()
    _, heads, width = q.shape
    assert width >= 16
    _unified[len(counts), heads, cdiv(max_seqlen_q, 16)](
        out, q, k, v, cu_seqlens_q, seqused_k, block_table, softmax_scale, softcap,
        heads, k.shape[2], block_table.shape[1], k.shape[1],
        window + 1 if fault and window > 0 else window, softcap > 0, width, 16,
    )  # fmt: skip


def plain_unified(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    max_seqlen_q: int,
    seqused_k: Tensor,
    block_table: Tensor,
    softmax_scale: float,
    window: int = 0,
    softcap: float = 0.0,
) -> Tensor:
    starts, rows = cu_seqlens_q.tolist(), []
    for i, length in enumerate(seqused_k.tolist()):
        keys, values = _read(k, block_table[i], length), _read(v, block_table[i], length)
        query = q[starts[i] : starts[i + 1]]
        rows.append(attend(query, keys, values, softmax_scale, window, softcap))
    return torch.cat(rows)


def unified_inputs(batch: int = 2, new: int = 5, past: int = 14, page: int = 8) -> Args:
    counts = lengths_up_to(batch, new)
    lengths = counts + lengths_up_to(batch, past + 1) - 1
    k, v, table = _cache(batch, new + past, page, 1, 16)
    return fp16(int(counts.sum()), 2, 16), k, v, offsets(counts), new, lengths, table, 0.25


@triton.jit
def _merge(
    out, out_lse, a, a_lse, b, b_lse, tokens, heads, width,
    H: tl.constexpr, D: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    token, h, d = tl.program_id(0), tl.arange(0, H), tl.arange(0, D)
    left = tl.load(a_lse + h * tokens + token, mask=h < heads, other=0.0)
    right = tl.load(b_lse + h * tokens + token, mask=h < heads, other=0.0)
    top = left if FAULT else tl.maximum(left, right)
    left, right = tl.exp(left - top), tl.exp(right - top)
    total = left + right
    at = (token * heads + h[:, None]) * width + d[None, :]
    live = (h[:, None] < heads) & (d[None, :] < width)
    merged = tl.load(a + at, mask=live, other=0.0).to(tl.float32) * (left / total)[:, None]
    merged += tl.load(b + at, mask=live, other=0.0).to(tl.float32) * (right / total)[:, None]
    tl.store(out + at, merged.to(tl.float16), mask=live)
    tl.store(out_lse + h * tokens + token, top + tl.log(total), mask=h < heads)


def merge(
    fault: bool,
    output: Tensor,
    prefix: Tensor,
    prefix_lse: Tensor,
    suffix: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor,
) -> None:
    need_dense(torch.float16, output, prefix, suffix)
    need_dense(torch.float32, output_lse, prefix_lse, suffix_lse)
    tokens, heads, width = prefix.shape
    assert output.shape == prefix.shape == suffix.shape
    assert output_lse.shape == prefix_lse.shape == suffix_lse.shape == (heads, tokens)
    _merge[(tokens,)](
        output, output_lse, prefix, prefix_lse, suffix, suffix_lse, tokens, heads, width,
        next_power(heads), next_power(width), fault,
    )  # fmt: skip


def plain_merge(
    prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor
) -> tuple[Tensor, Tensor]:
    both = torch.stack([prefix_lse, suffix_lse])
    share = both.softmax(0).transpose(1, 2)[..., None]
    return (prefix * share[0] + suffix * share[1]).to(prefix.dtype), both.logsumexp(0)


ENTRIES = [
    *pair(
        "paged-decode",
        "Triton decoding over block tables, after vLLM's test_paged_attention.",
        (
            "stale-page",
            "values past the length are loaded, so a NaN there survives its weight of 0.",
        ),
        plain_decode,
        decode,
        decode_inputs,
        sizes=True,
        contract={"outputs": ["out"]},
        vary={"page": [8, 16]},
    ),
    *pair(
        "unified-attention",
        "Triton prefill over a paged cache, after vLLM's test_triton_unified_attn.",
        ("wide-window", "the sliding window takes in one key too many."),
        plain_unified,
        unified,
        unified_inputs,
        sizes=True,
        contract={"outputs": ["out"]},
        vary={"window": [8], "softcap": [30.0]},
    ),
    *pair(
        "merge-states",
        "Triton merge of two attention states, after vLLM's test_merge_attn_states.",
        (
            "prefix-shift",
            "exponents are shifted by the prefix's lse, not the larger, and overflow.",
        ),
        plain_merge,
        merge,
        lambda: (fp16(5, 3, 24), torch.randn(3, 5), fp16(5, 3, 24), torch.randn(3, 5)),
        contract={"outputs": ["output", "output_lse"]},
    ),
]
