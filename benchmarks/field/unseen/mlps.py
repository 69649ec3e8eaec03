"""Activations, gated MLPs and split matrix products."""

import math
from functools import partial
from typing import cast

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from .opaque import Array, Result, launch, rows, sigmoid
from .recipes import BF16, FP16, FP32, Recipe, Variant, derived, fault, sound
from .transformer import MLP, Block, GatedMLP, decoder, encoder


def erf_gelu(x: Array) -> Result:
    cdf = 0.5 * (1 + np.vectorize(math.erf, otypes=[np.float32])(x / math.sqrt(2)))
    density = np.exp(-0.5 * x * x) / math.sqrt(2 * math.pi)
    return (x * cdf,), lambda grad: (grad * (cdf + x * density),)


def tanh_gelu(x: Array) -> Result:
    root = math.sqrt(2 / math.pi)
    t = np.tanh(root * x * (1 + 0.044715 * x * x))
    slope = 0.5 * (1 + t + x * (1 - t * t) * root * (1 + 3 * 0.044715 * x * x))
    return (0.5 * x * (1 + t),), lambda grad: (grad * slope,)


def sigmoid_gelu(x: Array) -> Result:
    s = sigmoid(1.702 * x)
    return (x * s,), lambda grad: (grad * s * (1 + 1.702 * x * (1 - s)),)


class GeluKernel(nn.Module):
    def __init__(self, old: nn.Module, variant: Variant) -> None:
        super().__init__()
        self.variant = variant
        self.kernel = erf_gelu if isinstance(old, nn.GELU) else tanh_gelu
        if variant.flaw == "gelu-kernel-uses-tanh-form":
            self.kernel = tanh_gelu
        elif variant.flaw == "gpt2-gelu-kernel-uses-sigmoid-form":
            self.kernel = sigmoid_gelu

    def forward(self, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, x)[0]


class SwigluKernelMLP(nn.Module):
    def __init__(self, old: GatedMLP, variant: Variant) -> None:
        super().__init__()
        self.gate, self.up, self.down, self.variant = old.gate, old.up, old.down, variant

    def kernel(self, gate: Array, up: Array) -> Result:
        s = sigmoid(gate)
        silu = gate * s
        # The flawed kernel has overwritten `gate` with its activation to save memory.
        saved = silu if self.variant.flaw == "swiglu-backward-reads-overwritten-gate" else gate
        slope = s * (1 + saved * (1 - s))
        return (silu * up,), lambda grad: (grad * up * slope, grad * silu)

    def forward(self, x: Tensor) -> Tensor:
        (hidden,) = launch(self.kernel, self.variant.dtype, self.gate(x), self.up(x))
        out: Tensor = self.down(hidden)
        return out


class PackedMLP(nn.Module):
    def __init__(self, old: GatedMLP, variant: Variant) -> None:
        super().__init__()
        first, second = old.gate.weight, old.up.weight
        if variant.flaw == "gate-and-up-packed-in-wrong-order":
            first, second = second, first
        self.gate_up = derived(torch.cat((first, second)), variant.dtype)
        self.down = old.down

    def forward(self, x: Tensor) -> Tensor:
        gate, up = F.linear(x, self.gate_up).chunk(2, -1)
        out: Tensor = self.down(F.silu(gate) * up)
        return out


class ShardedMLP(nn.Module):
    """Tensor parallelism over two shards, run one after the other."""

    def __init__(self, old: MLP, variant: Variant) -> None:
        super().__init__()
        self.up, self.down, self.variant = old.up, old.down, variant

    def forward(self, x: Tensor) -> Tensor:
        shards = zip(
            self.up.weight.chunk(2),
            self.up.bias.chunk(2),
            self.down.weight.chunk(2, 1),
            strict=True,
        )
        parts = []
        for rank, (up, up_bias, down) in enumerate(shards):
            adds_bias = rank == 0 or self.variant.flaw == "every-shard-adds-the-bias"
            hidden = F.gelu(F.linear(x, up, up_bias))
            parts.append(F.linear(hidden, down, self.down.bias if adds_bias else None))
        return torch.stack(parts).sum(0)


class SplitKLinear(nn.Module):
    """A product without bias that sums its inner dimension in blocks of 64."""

    def __init__(self, old: nn.Linear, variant: Variant) -> None:
        super().__init__()
        self.weight, self.variant = old.weight, variant

    def kernel(self, x: Array, weight: Array) -> Result:
        inner = x.shape[-1]
        if self.variant.flaw == "split-k-drops-the-remainder":
            inner -= inner % 64
        parts = [x[..., i : i + 64] @ weight[:, i : i + 64].T for i in range(0, inner, 64)]
        return (np.sum(parts, 0),), lambda grad: (grad @ weight, rows(grad).T @ rows(x))

    def forward(self, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, x, self.weight)[0]


class PrescaledLinear(nn.Module):
    def __init__(self, old: nn.Linear, scale: float, variant: Variant) -> None:
        super().__init__()
        bias_scale = 1.0 if variant.flaw == "branch-scale-misses-the-bias" else scale
        self.scaled_weight = derived(old.weight.float() * scale, variant.dtype)
        self.scaled_bias = derived(old.bias.float() * bias_scale, variant.dtype)

    def forward(self, x: Tensor) -> Tensor:
        return F.linear(x, self.scaled_weight, self.scaled_bias)


def fold_branch_scale(block: Block, variant: Variant) -> Block:
    down = cast("MLP", block.mlp).down
    block.mlp.set_submodule("down", PrescaledLinear(down, block.scale, variant))
    block.scale = 1.0
    return block


class RecomputedMLP(nn.Module):
    def __init__(self, old: MLP, variant: Variant) -> None:
        super().__init__()
        self.up, self.act, self.drop, self.down = old.up, old.act, old.drop, old.down
        self.same_mask = variant.flaw != "recomputation-draws-new-dropout-mask"

    def run(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.drop(self.act(self.up(x))))
        return out

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = checkpoint(
            self.run, x, use_reentrant=False, preserve_rng_state=self.same_mask
        )
        return out


ENTRIES = (
    fault(
        "swiglu-backward-reads-overwritten-gate",
        "One layer's SiLU derivative reads the activated gate where it needs the raw one.",
        Recipe(partial(decoder, 5), GatedMLP, SwigluKernelMLP),
        BF16,
        "layers.2.mlp",
    ),
    fault(
        "gate-and-up-packed-in-wrong-order",
        "One layer of twelve packs its up projection before its gate.",
        Recipe(partial(decoder, 12), GatedMLP, PackedMLP),
        BF16,
        "layers.10.mlp",
    ),
    fault(
        "gelu-kernel-uses-tanh-form",
        "One layer's kernel computes the tanh approximation where the model has exact GELU.",
        Recipe(partial(encoder, 4), nn.GELU, GeluKernel),
        FP32,
        "layers.2.mlp.act",
    ),
    fault(
        "every-shard-adds-the-bias",
        "In one layer, both shards of a row-parallel projection add its bias.",
        Recipe(partial(encoder, 8), MLP, ShardedMLP),
        FP16,
        "layers.4.mlp.down",
    ),
    fault(
        "split-k-drops-the-remainder",
        "One projection sums whole blocks only: 256 of its 264 inputs.",
        Recipe(partial(decoder, 9), nn.Linear, SplitKLinear, only="layers.7.mlp.down"),
        BF16,
        "layers.7.mlp.down",
    ),
    fault(
        "branch-scale-misses-the-bias",
        "One block folds its branch scale of 0.9 into a weight but not into the bias.",
        Recipe(partial(encoder, 6, scale=0.9), Block, fold_branch_scale),
        FP32,
        "layers.2",
    ),
    fault(
        "recomputation-draws-new-dropout-mask",
        "One checkpointed MLP does not restore the random state before it recomputes.",
        Recipe(partial(encoder, 3, dropout=0.1), MLP, RecomputedMLP),
        FP32,
        "layers.1.mlp",
    ),
    sound(
        "swiglu-kernel",
        "A fused SiLU and product in all ten layers.",
        Recipe(partial(decoder, 10), GatedMLP, SwigluKernelMLP),
        BF16,
    ),
    sound(
        "sharded-mlp",
        "Each MLP runs as two tensor-parallel shards whose results are summed.",
        Recipe(partial(encoder, 8), MLP, ShardedMLP),
        BF16,
    ),
    sound(
        "split-k-projections",
        "Every projection sums its inner dimension in blocks.",
        Recipe(partial(decoder, 6), nn.Linear, SplitKLinear),
        FP32,
    ),
    sound(
        "branch-scale-folded-into-projection",
        "Each block's branch scale moves into the last projection of its MLP.",
        Recipe(partial(encoder, 6, scale=0.3), Block, fold_branch_scale),
        FP16,
    ),
    sound(
        "recomputed-mlp-with-dropout",
        "Checkpointed MLPs that replay their dropout masks, in training mode.",
        Recipe(partial(encoder, 3, dropout=0.1), MLP, RecomputedMLP),
        FP32,
    ),
)
