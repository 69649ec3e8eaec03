"""Routing to experts, and the experts' fused layer."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch import Tensor

from .build import Args, bf16, fp16, need_16_bits, need_dense, next_power, pair, within


@triton.jit
def _route(
    weights, ids, gating, experts,
    K: tl.constexpr, BLOCK: tl.constexpr, RENORMALIZE: tl.constexpr, FAULT: tl.constexpr,
):  # fmt: skip
    token, e = tl.program_id(0), tl.arange(0, BLOCK)
    padding = 0.0 if FAULT else float("-inf")
    logits = tl.load(gating + token * experts + e, mask=e < experts, other=padding).to(tl.float32)
    p = tl.exp(logits - tl.max(logits, 0))
    p = p / tl.sum(p, 0)
    free, chosen = e < experts, tl.zeros([BLOCK], tl.float32)
    for j in tl.static_range(K):
        best = tl.max(tl.where(free, logits, float("-inf")), 0)
        winner = tl.min(tl.where(free & (logits == best), e, experts - 1), 0)
        tl.store(ids + token * K + j, winner)
        chosen = tl.where(e == j, tl.sum(tl.where(e == winner, p, 0.0), 0), chosen)
        free = free & (e != winner)
    if RENORMALIZE:
        chosen = chosen / tl.sum(chosen, 0)
    tl.store(weights + token * K + e, chosen, mask=e < K)


def route(
    fault: bool,
    topk_weights: Tensor,
    topk_ids: Tensor,
    gating: Tensor,
    topk: int,
    renormalize: bool = False,
) -> None:
    need_dense(torch.float16, gating)
    need_dense(torch.float32, topk_weights)
    need_dense(torch.int32, topk_ids)
    tokens, experts = gating.shape
    assert topk_weights.shape == topk_ids.shape == (tokens, topk) and 0 < topk <= experts
    _route[(tokens,)](
        topk_weights, topk_ids, gating, experts, topk, next_power(experts), renormalize, fault
    )


def plain_route(gating: Tensor, topk: int, renormalize: bool = False) -> tuple[Tensor, Tensor]:
    weights, ids = gating.float().softmax(-1).topk(topk)
    return weights / weights.sum(-1, keepdim=True) if renormalize else weights, ids.int()


@torch.no_grad()
def fused_experts(
    fault: bool, hidden: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    need_16_bits(hidden, w1, w2)
    assert topk_weights.shape == topk_ids.shape and len(topk_ids) == len(hidden)
    assert len(w1) == len(w2) and within(topk_ids, 0, len(w1))
    ids, gains = topk_ids.flatten().long(), topk_weights.flatten().float()
    by_expert = ids.argsort(stable=True).split(ids.bincount(minlength=len(w1)).tolist())
    parts = hidden.new_zeros(len(ids), w2.shape[1])
    for expert, slots in enumerate(by_expert):
        for block in slots.split(16)[: 1 if fault else None]:
            x = hidden[block // topk_ids.shape[1]].float()
            gate, up = (x @ w1[expert].float().T).to(hidden.dtype).float().chunk(2, -1)
            inner = (F.silu(gate) * up).to(hidden.dtype).float()
            parts[block] = (inner @ w2[expert].float().T * gains[block, None]).to(hidden.dtype)
    return parts.view(*topk_ids.shape, -1).float().sum(1).to(hidden.dtype)


def plain_experts(
    hidden: Tensor, w1: Tensor, w2: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    parts = hidden.new_zeros(*topk_ids.shape, w2.shape[1])
    for expert in range(len(w1)):
        token, rank = torch.where(topk_ids == expert)
        gate, up = (hidden[token] @ w1[expert].T).chunk(2, -1)
        parts[token, rank] = (F.silu(gate) * up) @ w2[expert].T
    return (parts * topk_weights[..., None].to(hidden.dtype)).sum(1)


def experts_inputs(tokens: int = 9, experts: int = 4, width: int = 32, inner: int = 24) -> Args:
    weights, ids = plain_route(torch.randn(tokens, experts), min(2, experts), True)
    w1, w2 = bf16(experts, 2 * inner, width) / 8, bf16(experts, width, inner) / 8
    return bf16(tokens, width), w1, w2, weights, ids


ENTRIES = [
    *pair(
        "topk-softmax",
        "Triton router that writes weights and ids, after SGLang's test_topk_softmax.",
        ("padded-experts", "lanes past the last expert enter the softmax with a logit of 0."),
        plain_route,
        route,
        lambda: (fp16(5, 8), 2),
        contract={"outputs": ["topk_weights", "topk_ids"]},
        vary={"renormalize": [False, True]},
    ),
    *pair(
        "fused-experts",
        "Experts run on blocks of sorted tokens, after vLLM's test_fused_moe.",
        ("one-block", "each expert runs one block of 16 tokens, and its other tokens get zeros."),
        plain_experts,
        fused_experts,
        experts_inputs,
        sizes=True,
    ),
]
