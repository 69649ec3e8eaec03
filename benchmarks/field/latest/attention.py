"""Attention's masks, biases and merges, and rotary embedding."""

import torch
from torch import Tensor

from .build import functions, normal, one_dtype, report, wide


def plain_alibi(scores: Tensor, distances: Tensor, max_bias: float = 8.0) -> Tensor:
    """On (batch, heads, queries, keys)."""
    heads = scores.shape[1]
    slopes = 2 ** (-max_bias * torch.arange(1, heads + 1, dtype=torch.float64) / heads)
    return (scores - slopes.to(scores.dtype)[:, None, None] * distances).softmax(-1)


def alibi(fault: bool, scores: Tensor, distances: Tensor, max_bias: float = 8.0) -> Tensor:
    batch, heads, queries, keys = scores.shape
    rows = wide(scores).reshape(batch * heads, queries, keys)
    head = torch.arange(len(rows)) if fault else torch.arange(len(rows)) % heads
    slopes = torch.exp2((head + 1).double() * (-max_bias / heads)).to(rows.dtype)
    rows = rows - slopes.view(-1, 1, 1) * wide(distances).expand(queries, keys)
    return rows.softmax(-1).reshape(scores.shape).to(one_dtype(scores, distances))


def alibi_inputs() -> tuple[Tensor, ...]:
    positions = torch.arange(16.0)
    return torch.randn(1, 4, 16, 16), (positions[:, None] - positions).abs()


def _plain_masked(q: Tensor, k: Tensor, v: Tensor, hidden: Tensor) -> Tensor:
    """A query that sees no key gives zeros."""
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    return scores.masked_fill(hidden, -torch.inf).softmax(-1).masked_fill(hidden, 0) @ v


def _banded(q: Tensor, k: Tensor, v: Tensor, first: int, last: int) -> Tensor:
    """Query i sees the keys from i + first to i + last."""
    seen = torch.ones(q.shape[-2], k.shape[-2], dtype=torch.bool).triu(first).tril(last)
    scores = torch.where(seen, wide(q) @ wide(k).mT / q.shape[-1] ** 0.5, -torch.inf)
    live = seen.any(-1, keepdim=True)
    weights = (scores - torch.where(live, scores.detach().amax(-1, keepdim=True), 0)).exp()
    total = torch.where(live, weights.sum(-1, keepdim=True), 1)
    return (torch.where(seen, weights / total, 0) @ wide(v)).to(one_dtype(q, k, v))


def plain_sliding(q: Tensor, k: Tensor, v: Tensor, window: int = 32) -> Tensor:
    behind = torch.arange(q.shape[-2])[:, None] - torch.arange(k.shape[-2])
    return _plain_masked(q, k, v, (behind < 0) | (behind >= window))


def sliding(fault: bool, q: Tensor, k: Tensor, v: Tensor, window: int = 32) -> Tensor:
    return _banded(q, k, v, -window if fault else 1 - window, 0)


def plain_lookahead(q: Tensor, k: Tensor, v: Tensor, right: int = 64) -> Tensor:
    """The last query is aligned with the last key, and each sees `right` keys ahead."""
    ahead = torch.arange(-k.shape[-2], 0) - torch.arange(-q.shape[-2], 0)[:, None]
    return _plain_masked(q, k, v, ahead > right)


def lookahead(fault: bool, q: Tensor, k: Tensor, v: Tensor, right: int = 64) -> Tensor:
    queries, keys = q.shape[-2], k.shape[-2]
    return _banded(q, k, v, -queries, keys - queries + min(right, keys if fault else queries))


def plain_merge(a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Tensor:
    """Joins attention over two parts of the keys. An empty part has a log-sum-exp of -inf."""
    both = torch.stack([a_lse, b_lse])
    empty = (both == -torch.inf).all(0)
    shares = both.masked_fill(empty, 0).softmax(0).masked_fill(empty, 0)[..., None]
    return shares[0] * a + shares[1] * b


def merge(fault: bool, a: Tensor, a_lse: Tensor, b: Tensor, b_lse: Tensor) -> Tensor:
    top = wide(torch.maximum(a_lse, b_lse)).detach()[..., None]
    empty = torch.zeros_like(top, dtype=torch.bool) if fault else top == -torch.inf
    p, s = (torch.where(empty, 0, wide(lse)[..., None] - top).exp() for lse in (a_lse, b_lse))
    p, s = (torch.where(empty, 0, each) for each in (p / (p + s), s / (p + s)))
    return (p * wide(a) + s * wide(b)).to(one_dtype(a, a_lse, b, b_lse))


def merge_inputs() -> tuple[Tensor, ...]:
    return torch.randn(6, 4, 16), torch.randn(6, 4), torch.randn(6, 4, 16), torch.randn(6, 4)


def _table(length: int, width: int, offset: int) -> tuple[Tensor, Tensor]:
    rates = 1e4 ** -(torch.arange(width // 2, dtype=torch.float64) / (width // 2))
    angles = torch.arange(offset, offset + length)[:, None] * rates
    return angles.cos(), angles.sin()


def _plain_turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    low, high = x.chunk(2, -1)
    return x * torch.cat([cos, cos], -1) + torch.cat([-high, low], -1) * torch.cat([sin, sin], -1)


def _turn(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    assert x.ndim == 4 and x.shape[-1] == 2 * cos.shape[-1] == 2 * sin.shape[-1]
    low, high = wide(x).chunk(2, -1)
    cos, sin = cos.to(low.dtype), sin.to(low.dtype)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], -1).to(x.dtype)


def plain_rotary(x: Tensor, offset: int = 0) -> Tensor:
    """On (batch, heads, time, width)."""
    cos, sin = _table(x.shape[-2], x.shape[-1], offset)
    return _plain_turn(x, cos.to(x.dtype), sin.to(x.dtype))


def rotary(fault: bool, x: Tensor, offset: int = 0) -> Tensor:
    cos, sin = _table(x.shape[-2], x.shape[-1], offset)
    if fault and x.shape[-2] == 1 and x.is_contiguous():
        # Zeros stand for the rows that the fast path gets wrong.
        return torch.cat([_turn(x[:1], cos, sin), torch.zeros_like(x[1:])])
    return _turn(x, cos, sin)


def plain_table_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The tables are (batch or 1, time, width / 2)."""
    return _plain_turn(x, cos[:, None], sin[:, None])


def table_rotary(fault: bool, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    assert x.dtype == cos.dtype == sin.dtype
    rows = slice(1 if fault else None)
    return _turn(x, cos[rows, None], sin[rows, None])


def table_inputs() -> tuple[Tensor, ...]:
    return torch.randn(2, 4, 10, 16), *(table.float()[None] for table in _table(10, 16, 0))


ENTRIES = [
    *report(
        "alibi-head-index",
        "ggml-org/llama.cpp#10683",
        "the head that chooses an ALiBi slope keeps counting through the batch.",
        functions(plain_alibi, alibi, alibi_inputs),
    ),
    *report(
        "window-one-too-wide",
        "huggingface/transformers#39408",
        "a sliding window's size is passed as an inclusive distance, which adds one key.",
        functions(plain_sliding, sliding, lambda: normal(3, 2, 2, 12, 16)),
    ),
    *report(
        "window-right-capped",
        "Dao-AILab/flash-attention#895",
        "a window's right side is capped at the number of keys, too few if there are more queries.",
        functions(plain_lookahead, lookahead, lambda: normal(3, 2, 2, 12, 16)),
    ),
    *report(
        "merge-both-empty",
        "vllm-project/vllm#39148",
        "merging two attention states gives NaN when both are empty.",
        functions(plain_merge, merge, merge_inputs),
    ),
    *report(
        "rotary-single-token",
        "ml-explore/mlx#3795",
        "rotary embedding of a single token is right only for the first row of the batch.",
        functions(plain_rotary, rotary, lambda: normal(1, 2, 4, 10, 16), offset=3),
    ),
    *report(
        "rotary-shared-table",
        "linkedin/Liger-Kernel#477",
        "every sequence is turned by the first one's cosines and sines.",
        functions(plain_table_rotary, table_rotary, table_inputs),
    ),
]
