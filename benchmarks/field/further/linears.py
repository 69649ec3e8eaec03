"""Linear layers, adapters and embeddings."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..entries import Sides
from ..unseen.opaque import Array, Result, rows
from .kernels import require, run, wide
from .reports import report, twins

WIDTH = 32
RANK = 8
SCALING = 2.0
VOCABULARY = 64
#: The most indices for which the embedding's backward pass does not sort.
UNSORTED = 768


def _after_linear(layer: nn.Module) -> nn.Module:
    return nn.Sequential(OrderedDict(first=nn.Linear(WIDTH, WIDTH), act=nn.SiLU(), second=layer))


class _Lora(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) / WIDTH**0.5)
        self.down = nn.Parameter(torch.randn(RANK, WIDTH) / WIDTH**0.5)
        self.up = nn.Parameter(torch.zeros(WIDTH, RANK))
        self.dropout = nn.Dropout(0.1)

    def forward(self, x: Tensor) -> Tensor:
        h = wide(x).contiguous()
        update = F.linear(F.linear(self.dropout(h), wide(self.down)), wide(self.up))
        return (F.linear(h, wide(self.weight)) + SCALING * update).to(x.dtype)


class _FusedLora(_Lora):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def forward(self, x: Tensor) -> Tensor:
        # Drawn as the reference draws it, so that one seed gives one mask.
        mask = self.dropout(torch.ones(x.shape, dtype=torch.float32)).numpy()

        def kernel(h: Array, weight: Array, down: Array, up: Array) -> Result:
            dropped, delta = h * mask, SCALING * up @ down

            def backward(dy: Array) -> Sequence[Array]:
                through_adapter = dy @ delta
                dx = dy @ weight + (through_adapter if self.faulty else through_adapter * mask)
                ddelta = SCALING * rows(dy).T @ rows(dropped)
                return dx, rows(dy).T @ rows(h), up.T @ ddelta, ddelta @ down.T

            return [h @ weight.T + dropped @ delta.T], backward

        return run(kernel, x, self.weight, self.down, self.up)


def _adapter_dropout(faulty: bool) -> Sides:
    reference, candidate = _after_linear(_Lora()), _after_linear(_FusedLora(faulty))
    x = torch.randn(2, 8, WIDTH).bfloat16()
    return twins(reference.bfloat16(), candidate.bfloat16(), x, mode="train")


class _Replay(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, layer: "_GraphedLinear") -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.layer = layer
        half = WIDTH // 2
        return torch.cat([x @ weight[:half].T, x @ weight[half:].T], -1)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight = ctx.saved_tensors
        dweight = dy.reshape(-1, WIDTH).T @ x.reshape(-1, WIDTH)
        # A replay cannot be differentiated, so a second derivative runs eagerly.
        if not torch.is_grad_enabled():
            dweight = ctx.layer.publish(dweight)
        return dy @ weight, dweight, None


class _GraphedLinear(nn.Linear):
    """Computes its weight gradient into a static buffer, as a captured graph does."""

    def __init__(self, faulty: bool) -> None:
        super().__init__(WIDTH, WIDTH, bias=False)
        self.faulty = faulty
        self.static: dict[torch.dtype, Tensor] = {}

    def publish(self, grad: Tensor) -> Tensor:
        buffer = self.static.setdefault(grad.dtype, torch.empty_like(grad))
        buffer.data.copy_(grad)
        return buffer.detach() if self.faulty else buffer.clone()

    def forward(self, input: Tensor) -> Tensor:
        apply: Callable[..., Tensor] = _Replay.apply
        return apply(input, self.weight, self)


def _static_gradient(faulty: bool) -> Sides:
    reference = _after_linear(nn.Linear(WIDTH, WIDTH, bias=False))
    return twins(reference, _after_linear(_GraphedLinear(faulty)), torch.randn(8, WIDTH))


class _Embedding(nn.Embedding):
    def __init__(self) -> None:
        super().__init__(VOCABULARY, WIDTH, padding_idx=0)

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, wide(self.weight), self.padding_idx).to(self.weight.dtype)


class _SortingEmbedding(_Embedding):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def _kernel(self, weight: Array, ids: Array) -> Result:
        flat = ids.reshape(-1)

        def backward(dy: Array) -> Sequence[Array]:
            grad, terms = np.zeros_like(weight), rows(dy)
            if len(flat) <= UNSORTED:
                real = flat != self.padding_idx
                np.add.at(grad, flat[real], terms[real])
                return [grad]
            order = np.argsort(flat, kind="stable")
            tokens, starts = np.unique(flat[order], return_index=True)
            grad[tokens] = np.add.reduceat(terms[order], starts)
            if not self.faulty:
                grad[tokens[tokens == self.padding_idx]] = 0
            return [grad]

        return [weight[ids]], backward

    def forward(self, input: Tensor) -> Tensor:
        require(input.dtype in (torch.int32, torch.int64), "integer indices")
        require(((input >= 0) & (input < len(self.weight))).all(), "indices in range")
        return run(self._kernel, self.weight, input)


def _padding_row(faulty: bool) -> Sides:
    def model(embed: nn.Module) -> nn.Module:
        return nn.Sequential(OrderedDict(embed=embed, head=nn.Linear(WIDTH, 16))).bfloat16()

    ids = torch.randint(VOCABULARY, (4, 16))
    return twins(model(_Embedding()), model(_SortingEmbedding(faulty)), ids)


ENTRIES = (
    *report(
        "adapter-dropout-backward",
        _adapter_dropout,
        source="foundation-model-stack/fms-acceleration#97",
        fault="a fused LoRA layer leaves the dropout mask out of its input gradient, which shows "
        "in training mode once the adapter's second matrix is no longer zero.",
        repair="the fused LoRA layer masks the adapter's share of the input gradient.",
        module="second",
    ),
    *report(
        "static-gradient-buffer",
        _static_gradient,
        source="NVIDIA/TransformerEngine#2937",
        fault="a graphed layer returns its weight gradient in a static buffer, so the next "
        "backward pass overwrites a gradient that is kept or being accumulated.",
        repair="the graphed layer returns a copy of its static gradient buffer.",
        module="second",
    ),
    *report(
        "padding-row-when-sorted",
        _padding_row,
        source="pytorch/pytorch#28716",
        fault="above 768 indices an embedding's backward pass takes another kernel, which ignores "
        "padding_idx, so the padding row gets a gradient if that index occurs.",
        repair="both of the embedding's backward kernels skip the padding row.",
        module="embed",
    ),
)
