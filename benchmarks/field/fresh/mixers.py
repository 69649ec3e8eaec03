"""Gated scans and mixtures of experts."""

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .build import BF16, FP16, fault, fused, linear, load, sound, swapped

WIDTH, TAPS, CHUNK = 16, 4, 64
EXPERTS, CHOSEN, CAPACITY = 4, 2, 128


def causal_conv(x, weight):
    history = functional.pad(x.mT, (TAPS - 1, 0))
    return functional.conv1d(history, weight[:, None], groups=WIDTH).mT


class ShortConv(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, TAPS) / 2)

    def forward(self, x):
        return causal_conv(x, self.weight)


def recur(decay, x):
    """Every state of h[t] = decay[t] * h[t - 1] + x[t], starting from zero."""
    state, states = 0, []
    for factor, step in zip(decay.unbind(1), x.unbind(1), strict=True):
        state = factor * state + step
        states.append(state)
    return torch.stack(states, 1)


class Scan(nn.Module):
    def forward(self, gate, x):
        return recur(gate.sigmoid(), x)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.conv = ShortConv()
        self.gate = linear(WIDTH, WIDTH)
        self.scan = Scan()
        self.out = linear(WIDTH, WIDTH)

    def forward(self, x):
        hidden = functional.silu(self.conv(self.norm(x)))
        return x + self.out(self.scan(self.gate(hidden), hidden))


def recurrent():
    return nn.Sequential(Recurrent(), Recurrent()), (torch.randn(2, 20, WIDTH),)


class ReversedTaps(ShortConv):
    def forward(self, x):
        def by_lag(x, weight):
            lagged = (functional.pad(x, (0, 0, lag, 0))[:, : x.shape[1]] for lag in range(TAPS))
            return sum(past * weight[:, lag] for lag, past in enumerate(lagged))

        return fused(by_lag, x, self.weight)


class Chunked(Scan):
    def forward(self, gate, x):
        carry, chunks = 0, []
        for decay, part in zip(gate.sigmoid().split(CHUNK, 1), x.split(CHUNK, 1), strict=True):
            inclusive = decay.cumprod(1)
            exclusive = functional.pad(inclusive[:, :-1], (0, 0, 1, 0), value=1)
            chunks.append(recur(decay, part) + exclusive * carry)
            carry = chunks[-1][:, -1:]
        return torch.cat(chunks, 1)


class Doubling(Scan):
    def forward(self, gate, x):
        if gate.shape != x.shape or x.ndim != 3:
            raise ValueError("expected two tensors of shape (batch, time, channels)")
        decay = gate.sigmoid()
        for level in range(max(1, (x.shape[1] - 1).bit_length())):
            shift = (0, 0, 1 << level, 0)
            x = x + decay * functional.pad(x, shift)[:, : x.shape[1]]
            decay = decay * functional.pad(decay, shift)[:, : x.shape[1]]
        return x


class UnshiftedAdjoint(torch.autograd.Function):
    @staticmethod
    def forward(ctx, gate, x):
        logits, wide = load(gate, x)
        decay = logits.sigmoid()
        states = recur(decay, wide)
        ctx.save_for_backward(decay, states)
        return states.to(x.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (decay, states), (grad,) = ctx.saved_tensors, load(grad)
        adjoint = recur(decay.flip(1), grad.flip(1)).flip(1)
        previous = functional.pad(states[:, :-1], (0, 0, 1, 0))
        return adjoint * previous * decay * (1 - decay), adjoint


class ScanKernel(Scan):
    def forward(self, gate, x):
        return UnshiftedAdjoint.apply(gate, x)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(EXPERTS, WIDTH) / 4)

    def forward(self, x):
        logits, chosen = functional.linear(x, self.weight).topk(CHOSEN)
        return logits.softmax(-1), chosen


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) / 4)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) / 6)

    def expert(self, number, x):
        return functional.silu(x @ self.up[number]) @ self.down[number]

    def forward(self, x, weights, chosen):
        out = torch.zeros_like(x)
        for number in range(EXPERTS):
            token, slot = torch.where(chosen == number)
            out = out.index_add(
                0, token, self.expert(number, x[token]) * weights[token, slot, None]
            )
        return out


class Mixture(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.router = Router()
        self.experts = Experts()

    def forward(self, x):
        tokens = self.norm(x).reshape(-1, WIDTH)
        return x + self.experts(tokens, *self.router(tokens)).reshape(x.shape)


def mixture():
    return nn.Sequential(Mixture(), Mixture()), (torch.randn(2, 12, WIDTH),)


class Unnormalised(Router):
    def forward(self, x):
        weights, chosen = functional.linear(x, self.weight).softmax(-1).topk(CHOSEN)
        return weights, chosen


class Sorted(Experts):
    capacity = None

    def forward(self, x, weights, chosen):
        flat = chosen.flatten()
        queues = flat.argsort(stable=True).split(flat.bincount(minlength=EXPERTS).tolist())
        queues = [queue[: self.capacity] for queue in queues]
        slots = chosen.shape[-1]
        results = [self.expert(number, x[queue // slots]) for number, queue in enumerate(queues)]
        order = torch.cat(queues)
        weighted = torch.cat(results) * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // slots, weighted)


class FixedCapacity(Sorted):
    capacity = CAPACITY


class ConstantWeights(Sorted):
    def forward(self, x, weights, chosen):
        return super().forward(x, weights.detach(), chosen)


ENTRIES = [
    fault(
        "causal-conv-taps-reversed",
        "Taps are indexed by lag, which reverses the filter.",
        swapped(recurrent, "1.conv", ReversedTaps, BF16),
    ),
    fault(
        "chunked-scan-carry-decay",
        "The state carried into each later chunk of 64 steps misses the decay of the current step.",
        swapped(recurrent, "0.scan", Chunked),
    ),
    fault(
        "scan-backward-unshifted-decay",
        "The reverse scan multiplies by the decay of step t rather than of step t + 1.",
        swapped(recurrent, "1.scan", ScanKernel, FP16),
    ),
    fault(
        "router-weights-unnormalised",
        "The softmax runs over all experts and the chosen weights are not renormalised.",
        swapped(mixture, "0.router", Unnormalised),
    ),
    fault(
        "experts-drop-overflow",
        "Tokens beyond the 128 that an expert's buffer holds are silently dropped.",
        swapped(mixture, "1.experts", FixedCapacity),
    ),
    fault(
        "experts-detach-routing-weights",
        "The routing weights are detached when outputs are combined, so they get no gradient.",
        swapped(mixture, "0.experts", ConstantWeights),
    ),
    sound(
        "scan-by-doubling",
        "The recurrence is an associative scan of logarithmic depth.",
        swapped(recurrent, "0.scan", Doubling),
    ),
    sound(
        "experts-sorted-dispatch",
        "Tokens are sorted by expert and combined with one indexed sum.",
        swapped(mixture, "1.experts", Sorted),
    ),
]
