"""Norms, routers and a state-space step, fused or ported."""

import copy

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..entries import Sides
from .build import functions, report


def plain_norm(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.layer_norm(x, x.shape[-1:], weight, bias)


def norm_inputs() -> tuple[Tensor, ...]:
    return torch.randn(6, 32), torch.randn(32), torch.randn(32)


@torch.no_grad()
def one_pass_norm(fault: bool, x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    mean = x.mean(-1, keepdim=True)
    if fault:
        variance = (x.square().mean(-1, keepdim=True) - mean.square()).clamp(min=0)
    else:
        variance = (x - mean).square().mean(-1, keepdim=True)
    return (x - mean) * (variance + 1e-5).rsqrt() * weight + bias


class NormLinear(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 24)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.linear(self.norm(x))
        return y


class FoldedNormLinear(nn.Module):
    def __init__(self, fault: bool, plain: NormLinear) -> None:
        super().__init__()
        self.fault = fault
        self.norm, self.linear = copy.deepcopy(plain.norm), copy.deepcopy(plain.linear)

    @torch.no_grad()
    def forward(self, x: Tensor) -> Tensor:
        weight, bias = self.linear.weight, self.linear.bias
        shift = bias if self.fault else bias + weight @ self.norm.bias
        return F.linear(F.layer_norm(x, x.shape[-1:]), weight * self.norm.weight, shift)


def folded(fault: bool) -> Sides:
    plain = NormLinear().eval()
    return Sides(plain, FoldedNormLinear(fault, plain).eval(), (torch.randn(2, 7, 32),))


def plain_state_step(state: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
    """The state is (batch, heads, width, size); `b` and `c` are (batch, groups, size)."""
    b, c = (t.repeat_interleave(x.shape[1] // t.shape[1], 1)[:, :, None] for t in (b, c))
    return ((state * decay[..., None, None] + x[..., None] * b) * c).sum(-1)


def state_step(
    fault: bool, state: Tensor, x: Tensor, decay: Tensor, b: Tensor, c: Tensor
) -> Tensor:
    heads, groups = x.shape[1], b.shape[1]
    assert heads % groups == 0 and b.shape == c.shape
    group = torch.arange(heads) % groups if fault else torch.arange(heads) // (heads // groups)
    new = state * decay[..., None, None] + x[..., None] * b[:, group, None]
    return (new @ c[:, group, :, None])[..., 0]


def state_inputs() -> tuple[Tensor, ...]:
    b, c = torch.randn(2, 1, 16), torch.randn(2, 1, 16)
    return torch.randn(2, 4, 8, 16), torch.randn(2, 4, 8), torch.rand(2, 4), b, c


def _best_groups(biased: Tensor) -> Tensor:
    """Whether each expert is in one of the two best of four groups."""
    assert biased.shape[1] % 4 == 0
    groups = biased.view(len(biased), 4, -1)
    best = groups.topk(2).values.sum(-1).topk(2).indices
    chosen = torch.zeros(len(biased), 4, dtype=torch.bool).scatter(1, best, True)
    return chosen.repeat_interleave(groups.shape[2], 1)


def plain_grouped_route(logits: Tensor, bias: Tensor) -> Tensor:
    scores = logits.sigmoid()
    biased = scores + bias
    ids = biased.masked_fill(~_best_groups(biased), -torch.inf).topk(3).indices
    return torch.zeros_like(scores).scatter(1, ids, scores.gather(1, ids))


@torch.no_grad()
def grouped_route(fault: bool, logits: Tensor, bias: Tensor) -> Tensor:
    scores = logits.sigmoid()
    biased = (scores + bias).contiguous()
    ids = torch.where(_best_groups(biased), biased, 0.0 if fault else -torch.inf).topk(3).indices
    return scores * torch.zeros_like(scores).scatter(1, ids, 1.0)


def plain_gate(logits: Tensor) -> Tensor:
    return logits.topk(2).values.softmax(-1)


@torch.no_grad()
def block_gate(fault: bool, logits: Tensor) -> Tensor:
    """One block of 256 threads proposes the experts."""
    blocks = logits.split(256, -1)[: 1 if fault else None]
    proposed = torch.cat([block.sort(-1, descending=True).values[..., :2] for block in blocks], -1)
    return proposed.topk(2).values.softmax(-1)


ENTRIES = [
    *report(
        "norm-one-pass",
        "tracel-ai/burn#5607",
        "the variance is the mean square less the squared mean, which cancels at a large mean.",
        functions(plain_norm, one_pass_norm, norm_inputs),
    ),
    *report(
        "folded-norm-bias",
        "spcl/QuaRot#30",
        "folding a norm into the next layer leaves out the norm's bias, which starts at zero.",
        folded,
    ),
    *report(
        "state-groups-tiled",
        "huggingface/transformers#37533",
        "groups are tiled over the heads instead of interleaved, which one group hides.",
        functions(plain_state_step, state_step, state_inputs),
    ),
    *report(
        "router-zero-mask",
        "sgl-project/sglang#3705",
        "dropped groups are masked with 0, which beats biased scores that are negative.",
        functions(plain_grouped_route, grouped_route, lambda: (torch.randn(6, 16), torch.rand(16))),
    ),
    *report(
        "router-first-256",
        "kekzl/imp#2056",
        "each of 256 threads holds one expert, so later experts are never chosen.",
        functions(plain_gate, block_gate, lambda: (torch.randn(5, 64),)),
    ),
]
