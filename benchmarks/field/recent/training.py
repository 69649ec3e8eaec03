"""Hand-written backward passes, a loss and an optimiser step."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import once_differentiable

from .build import functions, report
from .layers import norm_inputs, plain_norm


def _weights(q: Tensor, k: Tensor, causal: bool) -> Tensor:
    scores: Tensor = q @ k.mT * q.shape[-1] ** -0.5
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), -torch.inf)
    return scores.softmax(-1)


def plain_attention(q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    return _weights(q, k, causal) @ v


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, q: Tensor, k: Tensor, v: Tensor, causal: bool) -> Tensor:
        ctx.fault, ctx.causal = fault, causal
        ctx.save_for_backward(q, k, v)
        return _weights(q, k, causal) @ v

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v = ctx.saved_tensors
        p, dp = _weights(q, k, ctx.causal), grad @ v.mT
        ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * q.shape[-1] ** -0.5
        if ctx.fault:
            p, ds = p.tril(), ds.tril()
        return None, ds @ k, ds.mT @ q, p.mT @ grad, None


def attention(fault: bool, q: Tensor, k: Tensor, v: Tensor, causal: bool = True) -> Tensor:
    assert q.shape[:-2] == k.shape[:-2] == v.shape[:-2]
    out: Tensor = _Attention.apply(fault, q, k, v, causal)  # type: ignore[no-untyped-call]
    return out


def plain_scan(x: Tensor, gate: Tensor, ranks: int = 1) -> Tensor:
    """On (heads, time, width). The number of ranks that share the sequence changes nothing."""
    state, states = torch.zeros_like(x[:, 0]), []
    for t in range(x.shape[1]):
        state = gate[:, t].sigmoid() * state + x[:, t]
        states.append(state)
    return torch.stack(states, 1)


def _carried_back(grad: Tensor, decay: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
    """The gradients of a shard's states, and of the state before it."""
    totals = torch.empty_like(grad, memory_format=torch.contiguous_format)
    for t in reversed(range(grad.shape[1])):
        totals[:, t] = carry + grad[:, t]
        carry = totals[:, t] * decay[:, t]
    return totals, carry


class _ShardedScan(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, x: Tensor, gate: Tensor, ranks: int) -> Tensor:
        states = plain_scan(x, gate)
        ctx.fault, ctx.ranks = fault, ranks
        ctx.save_for_backward(gate.sigmoid(), F.pad(states, (0, 0, 1, -1)))
        return states

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        decay, before = ctx.saved_tensors
        shards = list(zip(grad.chunk(ctx.ranks, 1), decay.chunk(ctx.ranks, 1), strict=True))
        carry, parts = torch.zeros_like(grad[:, 0]), []
        for part, decays in reversed(shards):
            parts.append(_carried_back(part, decays, carry)[0])
            carry = _carried_back(part, decays[:1] if ctx.fault else decays, carry)[1]
        dx = torch.cat(parts[::-1], 1)
        return None, dx, dx * before * (1 - decay) * decay, None


def scan(fault: bool, x: Tensor, gate: Tensor, ranks: int = 1) -> Tensor:
    assert x.ndim == 3 and x.shape == gate.shape and ranks >= 1
    out: Tensor = _ShardedScan.apply(fault, x, gate, ranks)  # type: ignore[no-untyped-call]
    return out


class _Norm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, fault: bool, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        centred = x - x.mean(-1, keepdim=True)
        inverse = (centred.square().mean(-1, keepdim=True) + 1e-5).rsqrt()
        ctx.rows = len(x) if fault and x.ndim > 1 else x.numel() // x.shape[-1]
        ctx.save_for_backward(centred * inverse, inverse, weight)
        return centred * inverse * weight + bias

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        normed, inverse, weight = ctx.saved_tensors
        g, n = (grad * weight).reshape(ctx.rows, -1), normed.reshape(ctx.rows, -1)
        dx = g - g.mean(-1, keepdim=True) - n * (g * n).mean(-1, keepdim=True)
        dw, db = (t.reshape(ctx.rows, -1).sum(0)[: len(weight)] for t in (grad * normed, grad))
        return None, dx.reshape(grad.shape) * inverse, dw, db


def norm(fault: bool, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    out: Tensor = _Norm.apply(fault, x, weight, bias)  # type: ignore[no-untyped-call]
    return out


def plain_mse_backward(grad: Tensor, x: Tensor, target: Tensor) -> Tensor:
    return 2 * (x - target) * grad / x.numel()


@torch.no_grad()
def mse_backward(fault: bool, grad: Tensor, x: Tensor, target: Tensor) -> Tensor:
    assert x.shape == target.shape
    spread = grad.expand(x.shape)
    # Zeros stand for the memory that follows a short buffer.
    flat = F.pad(grad.flatten(), (0, x.numel() - grad.numel())) if fault else spread.flatten()
    return ((x - target).flatten() * flat * (2 / x.numel())).view(x.shape)


def plain_policy_loss(
    logps: Tensor, old_logps: Tensor, advantages: Tensor, importance: Tensor | None = None
) -> Tensor:
    ratio, gain = (logps - old_logps).exp(), advantages[:, None]
    losses = -torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
    return (losses if importance is None else losses * importance).mean()


def policy_loss(
    fault: bool,
    logps: Tensor,
    old_logps: Tensor,
    advantages: Tensor,
    importance: Tensor | None = None,
) -> Tensor:
    assert logps.shape == old_logps.shape and len(advantages) == len(logps)
    sums = []
    for begin in range(0, len(logps), 2):
        rows = slice(begin, begin + 2)
        ratio, gain = (logps[rows] - old_logps[rows]).exp(), advantages[rows, None]
        gains = torch.minimum(ratio * gain, ratio.clamp(0.8, 1.2) * gain)
        if importance is not None and not fault:
            gains = gains * importance.expand_as(logps)[rows]
        sums.append(gains.sum())
    return -torch.stack(sums).sum() / logps.numel()


def policy_inputs() -> tuple[Tensor, ...]:
    logps = -1 - 2 * torch.rand(4, 9)
    return logps, logps + 0.2 * torch.randn(4, 9), torch.randn(4)


def plain_adam(
    p: Tensor, grad: Tensor, m: Tensor, v: Tensor, lr: float = 1e-3, weight_decay: float = 0.0
) -> tuple[Tensor, Tensor, Tensor]:
    """The fifth step."""
    grad = grad + weight_decay * p
    m, v = 0.9 * m + 0.1 * grad, 0.999 * v + 0.001 * grad.square()
    return p - lr * (m / (1 - 0.9**5)) / ((v / (1 - 0.999**5)).sqrt() + 1e-8), m, v


@torch.no_grad()
def adam(
    fault: bool,
    p: Tensor,
    grad: Tensor,
    m: Tensor,
    v: Tensor,
    lr: float = 1e-3,
    weight_decay: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    if fault:
        p = p * (1 - lr * weight_decay)
    else:
        grad = grad.add(p, alpha=weight_decay)
    m, v = m.lerp(grad, 0.1), (0.999 * v).addcmul(grad, grad, value=0.001)
    root = v.sqrt() * (1 - 0.999**5) ** -0.5 + 1e-8
    return p.addcdiv(m, root, value=-lr / (1 - 0.9**5)), m, v


def _normal(count: int, *shape: int) -> tuple[Tensor, ...]:
    return tuple(torch.randn(shape) for _ in range(count))


ENTRIES = [
    *report(
        "backward-always-causal",
        "triton-lang/triton#5660",
        "attention's backward visits only the causal triangle, even when causal is off.",
        functions(plain_attention, attention, lambda: _normal(3, 1, 2, 12, 16)),
    ),
    *report(
        "shard-gate-offset",
        "fla-org/flash-linear-attention#1115",
        "the state's gradient that passes between ranks uses the first head's gates for all.",
        functions(plain_scan, scan, lambda: _normal(2, 3, 10, 8)),
    ),
    *report(
        "norm-backward-rank",
        "flagos-ai/FlagGems#5392",
        "layer norm's backward takes the first axis for the rows, which holds only for matrices.",
        functions(plain_norm, norm, norm_inputs),
    ),
    *report(
        "mse-scalar-upstream",
        "flagos-ai/FlagGems#5212",
        "the backward operator does not broadcast a scalar upstream gradient, and reads past it.",
        functions(plain_mse_backward, mse_backward, lambda: _normal(3, 6, 20)),
    ),
    *report(
        "policy-importance",
        "linkedin/Liger-Kernel#1082",
        "the chunked policy loss ignores the optional importance ratios.",
        functions(plain_policy_loss, policy_loss, policy_inputs),
    ),
    *report(
        "adam-decoupled-decay",
        "flagos-ai/FlagGems#4988",
        "Adam's weight decay follows AdamW's rule, so the moments never see it.",
        functions(plain_adam, adam, lambda: (*_normal(3, 64), torch.randn(64).abs())),
    ),
]
