"""A mixture of experts, its kernels, and the functions that such kernels are made of."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..unseen.opaque import Array
from .launching import Single, run
from .models import RMSNorm, wide
from .planting import Hosted, Inputs, function, planted, rewritten

WIDTH = 32
EXPERTS = 4
TOP = 2


class Router(nn.Linear):
    """The balancing bias takes part in choosing experts, but not in weighting them."""

    balance: Tensor

    def __init__(self) -> None:
        super().__init__(WIDTH, EXPERTS, bias=False)
        self.register_buffer("balance", torch.zeros(EXPERTS))

    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        picked = scores.gather(-1, chosen)
        return picked / picked.sum(-1, keepdim=True)

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:  # type: ignore[override]
        scores = F.linear(x, self.weight).sigmoid()
        chosen = (scores + self.balance).topk(TOP).indices
        return self.weigh(scores, chosen), chosen


class Experts(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Parameter(torch.randn(EXPERTS, WIDTH, 2 * WIDTH) * WIDTH**-0.5)
        self.down = nn.Parameter(torch.randn(EXPERTS, 2 * WIDTH, WIDTH) * (2 * WIDTH) ** -0.5)

    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        every = (F.silu(x @ self.up) @ self.down).transpose(0, 1)
        return (every.take_along_dim(chosen[..., None], 1) * weights[..., None]).sum(1)


class Layer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = RMSNorm(WIDTH)
        self.router = Router()
        self.experts = Experts()

    def forward(self, x: Tensor) -> Tensor:
        h = self.norm(x).reshape(-1, WIDTH)
        out: Tensor = x + self.experts(h, *self.router(h)).reshape(x.shape)
        return out


class Mixture(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(Layer(), Layer(), Layer())

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.layers(x)
        return out


def mixture() -> Hosted:
    return Mixture(), (torch.randn(2, 16, WIDTH),)


class BiasedRouter(Router):
    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        return super().weigh(scores + self.balance, chosen)


class RawRouter(Router):
    def weigh(self, scores: Tensor, chosen: Tensor) -> Tensor:
        return scores.gather(-1, chosen)


class SortedExperts(Experts):
    def forward(self, x: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        flat = chosen.flatten()
        order = flat.argsort(descending=True, stable=True).flip(0)
        groups = x[order // TOP].split(flat.bincount(minlength=EXPERTS).tolist())
        outputs = torch.cat([F.silu(h @ self.up[e]) @ self.down[e] for e, h in enumerate(groups)])
        weighted = outputs * weights.flatten()[order, None]
        return torch.zeros_like(x).index_add(0, order // TOP, weighted)


def top_gates(logits: Tensor) -> Tensor:
    # A stable sort settles ties in favour of the lowest index.
    values, chosen = logits.sort(dim=-1, descending=True, stable=True)
    return torch.zeros_like(logits).scatter(-1, chosen[..., :TOP], values[..., :TOP].softmax(-1))


def threshold_gates(logits: Tensor) -> Tensor:
    threshold = logits.topk(TOP).values[..., -1:]
    return logits.masked_fill(logits < threshold, -torch.inf).softmax(-1)


def grouped_matmul(x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    groups = wide(x).split(sizes.tolist())
    return torch.cat([h @ w for h, w in zip(groups, wide(weights), strict=True)]).to(x)


def _launch_groups(x: Tensor, weights: Tensor, edges: list[int]) -> Tensor:
    if x.ndim != 2 or weights.ndim != 3 or edges[-1] != len(x):
        raise ValueError("expected a matrix whose rows the groups cover, and a stack of matrices")
    spans = [slice(edges[e], edges[e + 1]) for e in range(len(edges) - 1)]

    def kernel(x: Array, weights: Array) -> Single:
        out = np.zeros((len(x), weights.shape[2]), np.float32)
        for e, span in enumerate(spans):
            out[span] = x[span] @ weights[e]

        def backward(dy: Array) -> Sequence[Array]:
            dx, dw = np.zeros_like(x), np.zeros_like(weights)
            for e, span in enumerate(spans):
                dx[span], dw[e] = dy[span] @ weights[e].T, x[span].T @ dy[span]
            return dx, dw

        return out, backward

    return run(kernel, torch.bfloat16, x, weights)


def fused_grouped_matmul(x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    return _launch_groups(x, weights, [0, *sizes.cumsum(0).tolist()])


def compacted_grouped_matmul(x: Tensor, weights: Tensor, sizes: Tensor) -> Tensor:
    return _launch_groups(x, weights, [0, *sizes[sizes > 0].cumsum(0).tolist()])


def _groups() -> Inputs:
    x, weights = torch.randn(32, WIDTH), torch.randn(EXPERTS, WIDTH, 64)
    return x.bfloat16(), weights.bfloat16(), torch.full((EXPERTS,), 8)


ENTRIES = (
    planted(
        "balance-leaks-into-weights",
        "The router adds its balancing bias to the mixing weights as well as to the selection, "
        "which shows only once that buffer has left 0.",
        mixture,
        "layers.1.router",
        BiasedRouter,
    ),
    planted(
        "gates-not-renormalised",
        "The router does not divide the chosen experts' scores by their sum.",
        mixture,
        "layers.2.router",
        RawRouter,
    ),
    function(
        "threshold-keeps-ties",
        "The gate keeps every logit at or above the second largest, so a tie at that value "
        "activates more than two experts.",
        top_gates,
        threshold_gates,
        lambda: (torch.randn(32, 8),),
        fault=True,
    ),
    function(
        "empty-group-shifts-weights",
        "The grouped matmul drops empty groups from its offsets but not from its weights, so "
        "groups after an empty one use an earlier group's matrix.",
        grouped_matmul,
        compacted_grouped_matmul,
        _groups,
        fault=True,
    ),
    rewritten(
        "dispatch-reverses-ties",
        "The experts sort tokens by expert, with ties in reverse order, and scatter results back.",
        mixture,
        Experts,
        SortedExperts,
    ),
    function(
        "grouped-matmul-by-offsets",
        "The grouped matmul works from cumulative offsets and allows empty groups.",
        grouped_matmul,
        fused_grouped_matmul,
        _groups,
        fault=False,
    ),
)
