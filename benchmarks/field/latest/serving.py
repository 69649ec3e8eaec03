"""Sampling, routing, experts, a quantised product and a chunked scan."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .build import functions, normal, one_dtype, report, wide

BLOCK = 16


def plain_top_k(logits: Tensor, k: int) -> Tensor:
    return logits.masked_fill(logits < logits.topk(k).values[:, -1:], -torch.inf)


def top_k(fault: bool, logits: Tensor, k: int) -> Tensor:
    assert logits.ndim == 2 and 1 <= k <= logits.shape[1]
    rows = logits.as_strided(logits.shape, (logits.shape[1], 1)) if fault else logits.contiguous()
    pivot = rows.sort(descending=True).values[:, k - 1, None]
    return rows.masked_fill(pivot > rows, -torch.inf)


def plain_gate(logits: Tensor, renormalize: bool = True, scale: float = 1.0) -> Tensor:
    weights = logits.softmax(-1).gather(-1, logits.topk(2).indices)
    return scale * (weights / weights.sum(-1, keepdim=True) if renormalize else weights)


def gate(fault: bool, logits: Tensor, renormalize: bool = True, scale: float = 1.0) -> Tensor:
    best, ids = wide(logits).detach().topk(2)
    powers = (wide(logits) - best[..., :1]).exp()
    chosen = (powers / powers.sum(-1, keepdim=True)).gather(-1, ids)
    total = chosen[..., :1] + chosen[..., 1:] if renormalize else 1
    factor = 1.0 if fault and not renormalize else scale
    return (chosen * (factor / total)).to(logits.dtype)


def plain_experts(
    x: Tensor, weights: Tensor, ids: Tensor, gates: Tensor, scale: float = 1.0
) -> Tensor:
    outputs = (weights[ids] @ x[:, None, :, None])[..., 0]
    return (outputs * gates[..., None]).sum(1) * scale


def experts(
    fault: bool, x: Tensor, weights: Tensor, ids: Tensor, gates: Tensor, scale: float = 1.0
) -> Tensor:
    assert x.ndim == ids.ndim == 2 and weights.ndim == 3 and ids.shape == gates.shape
    assert len(x) == len(ids) and ids.dtype in (torch.int32, torch.int64)
    dtype, direct = one_dtype(x, weights, gates), ids.shape[1] == 1 and (fault or scale == 1)
    slots = [
        torch.einsum("toi,ti->to", wide(weights)[chosen], wide(x)) * wide(share)[:, None]
        for chosen, share in zip(ids.T, gates.T, strict=True)
    ]
    if direct and scale == 1:
        return slots[0].to(dtype)
    # Zeros stand for a buffer that nothing has written.
    buffer = torch.zeros_like(slots[0])[None] if direct else torch.stack(slots)
    return (buffer.sum(0) * scale).to(dtype)


def expert_inputs() -> tuple[Tensor, ...]:
    gates, ids = torch.randn(6, 4).softmax(-1).topk(2)
    return torch.randn(6, 16), torch.randn(4, 16, 16) / 4, ids, gates


def plain_scaled_linear(x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    """Each block of a row's integer codes has one scale."""
    return x @ (codes * scales.repeat_interleave(BLOCK, 1)).T


def scaled_linear(fault: bool, x: Tensor, codes: Tensor, scales: Tensor) -> Tensor:
    assert codes.dtype == torch.int8 and codes.shape == (len(scales), scales.shape[1] * BLOCK)
    assert x.shape[-1] == codes.shape[1]
    dtype, scales = one_dtype(x, scales), wide(scales)
    if fault:
        scales = scales + (scales.log2().ceil().exp2() - scales).detach()
    blocks = zip(wide(x).split(BLOCK, -1), codes.split(BLOCK, 1), scales.T, strict=True)
    return torch.stack([part @ (block.T * scale) for part, block, scale in blocks]).sum(0).to(dtype)


def scaled_inputs() -> tuple[Tensor, ...]:
    codes = torch.randint(-127, 128, (24, 64), dtype=torch.int8)
    return torch.randn(6, 64), codes, torch.randint(-10, -6, (24, 4)).float().exp2()


def plain_scan(x: Tensor, gates: Tensor, chunk: int = 16) -> Tensor:
    """On (batch, time, width). The size of a chunk changes nothing."""
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = gates[:, t].sigmoid() * state + x[:, t]
        states.append(state)
    return torch.stack(states, 1)


def chunked_scan(fault: bool, x: Tensor, gates: Tensor, chunk: int = 16) -> Tensor:
    # A chunk's decay can round to zero, which an infinite state would turn into NaN.
    assert x.ndim == 3 and x.shape == gates.shape and not x.isinf().any()
    chunks = wide(gates).split(chunk, 1)
    alone = [plain_scan(*pair) for pair in zip(wide(x).split(chunk, 1), chunks, strict=True)]
    decays = [F.logsigmoid(each).cumsum(1).exp() for each in chunks]
    parts = alone[:1]
    for i in range(1, len(alone)):
        entering = parts[-1][:, -1:]
        if fault:
            onward = torch.cat([each[:, -1:] for each in decays[i:]], 1).cumprod(1)
            entering = alone[i - 1][:, -1:] * (1 + onward.sum(1, keepdim=True))
        parts.append(alone[i] + decays[i] * entering)
    return torch.cat(parts, 1).to(one_dtype(x, gates))


ENTRIES = [
    *report(
        "top-k-row-stride",
        "vllm-project/vllm#42684",
        "rows are taken to lie a vocabulary apart, which a slice of padded logits does not.",
        functions(plain_top_k, top_k, lambda: (torch.randn(4, 100), 10)),
    ),
    *report(
        "gate-scale-nested",
        "sgl-project/sglang-jax#1282",
        "the routed scaling factor is applied only when the weights are renormalised.",
        functions(plain_gate, gate, lambda: normal(1, 6, 16), scale=2.5),
    ),
    *report(
        "single-expert-scale",
        "sgl-project/sglang#40187",
        "one expert per token bypasses the buffer that a scale other than 1 then reduces.",
        functions(plain_experts, experts, expert_inputs, scale=1.5),
    ),
    *report(
        "scales-rounded-up",
        "huggingface/transformers#47030",
        "block scales are rounded up to powers of two, and the codes are left as they were.",
        functions(plain_scaled_linear, scaled_linear, scaled_inputs),
    ),
    *report(
        "chunk-decay-axis",
        "huggingface/transformers#47246",
        "the recurrence between chunks sums its decays over the wrong axis.",
        functions(plain_scan, chunked_scan, lambda: normal(2, 2, 7, 8)),
    ),
]
