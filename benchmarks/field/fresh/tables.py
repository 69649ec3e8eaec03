"""Quantised weights and embedding tables."""

from collections import OrderedDict

import torch
from torch import nn
from torch.autograd.function import once_differentiable
from torch.nn import functional

from .build import BF16, FP16, fault, functions, fused, linear, load, sound, swapped
from .decoder import language_model

WIDTH, GROUP, STEP = 32, 16, 1 / 16


class Int4Linear(nn.Module):
    """Two weights to a byte, low nibble first, with a scale for each group of 16 inputs."""

    def __init__(self):
        super().__init__()
        self.register_buffer("packed", torch.randint(256, (WIDTH, WIDTH // 2), dtype=torch.uint8))
        self.scales = nn.Parameter(0.03 + 0.02 * torch.rand(WIDTH, WIDTH // GROUP))

    def levels(self):
        return torch.stack([self.packed % 16, self.packed // 16], -1).flatten(1).int() - 8

    def forward(self, x):
        return functional.linear(x, self.levels() * self.scales.repeat_interleave(GROUP, 1))


class Int4Kernel(Int4Linear):
    shifts = (0, 4)

    def forward(self, x):
        nibbles = (self.packed[..., None] >> torch.tensor(self.shifts)) & 15
        levels = nibbles.reshape(WIDTH, -1, GROUP) - 8

        def product(x, scales):
            return functional.linear(x, (levels * scales[..., None]).flatten(1))

        return fused(product, x, self.scales)


class HighNibbleFirst(Int4Kernel):
    shifts = (4, 0)


class TrainedInt8Linear(nn.Module):
    """Rounds its weight to int8 on each call, with a straight-through gradient."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(WIDTH, WIDTH) * WIDTH**-0.5)

    def rounded(self):
        weight = self.weight.detach()
        scale = weight.abs().amax(1, keepdim=True).clamp_min(1e-8) / 127
        return (weight / scale).round() * scale

    def forward(self, x):
        return functional.linear(x, self.rounded() + (self.weight - self.weight.detach()))


class RoundedOnce(TrainedInt8Linear):
    cache = None

    def rounded(self):
        if self.cache is None:
            self.cache = super().rounded()
        return self.cache.to(self.weight.dtype)


def _perceptron(layer):
    layers = OrderedDict(
        first=layer(), act=nn.SiLU(), second=layer(), squash=nn.Tanh(), head=linear(WIDTH, 8)
    )
    return nn.Sequential(layers), (torch.randn(12, WIDTH),)


def int4_model():
    return _perceptron(Int4Linear)


def int8_model():
    return _perceptron(TrainedInt8Linear)


def fake_quantise(x):
    levels = (x / STEP).clamp(-128, 127)
    return (levels + (levels.round() - levels).detach()) * STEP


def fake_quantise_by_cast(x):
    clipped = x.clamp(-128 * STEP, 127 * STEP)
    codes = (clipped.detach() / STEP).round().to(torch.int8)
    return codes.to(x.dtype) * STEP + (clipped - clipped.detach())


def fake_quantise_wrapping(x):
    codes = (x.detach() / STEP).round().long().to(torch.int8)
    return codes.to(x.dtype) * STEP + (x - x.detach())


def activations():
    return (torch.randn(12, WIDTH),)


class Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, table, tokens, padding, atomic):
        ctx.save_for_backward(tokens)
        ctx.shape, ctx.padding, ctx.atomic = table.shape, padding, atomic
        return functional.embedding(tokens, *load(table)).to(table.dtype)

    @staticmethod
    @once_differentiable
    def backward(ctx, grad):
        (tokens,), (grad,) = ctx.saved_tensors, load(grad)
        rows = grad.reshape(-1, ctx.shape[1])
        table = grad.new_zeros(ctx.shape).index_put_((tokens.flatten(),), rows, ctx.atomic)
        table[ctx.padding] = 0
        return table, None, None, None


class AtomicEmbedding(nn.Embedding):
    def forward(self, tokens):
        return Lookup.apply(self.weight, tokens, self.padding_idx, True)


class StoringEmbedding(nn.Embedding):
    def forward(self, tokens):
        return Lookup.apply(self.weight, tokens, self.padding_idx, False)


class IndexedEmbedding(nn.Embedding):
    def forward(self, tokens):
        return self.weight.index_select(0, tokens.flatten()).unflatten(0, tokens.shape)


ENTRIES = [
    fault(
        "int4-nibbles-swapped",
        "The high nibble of each byte is unpacked before the low one.",
        swapped(int4_model, "second", HighNibbleFirst, FP16),
    ),
    fault(
        "quantised-weight-cached",
        "The rounded weight is cached on the first call and goes stale when the weight changes.",
        swapped(int8_model, "first", RoundedOnce),
    ),
    fault(
        "int8-cast-wraps",
        "The clamp before the cast to int8 is missing, so values beyond about 8 wrap round.",
        functions(fake_quantise, fake_quantise_wrapping, activations),
    ),
    fault(
        "embedding-backward-overwrites",
        "The gradients of a repeated token overwrite each other rather than add up.",
        swapped(language_model, "embed", StoringEmbedding, BF16),
    ),
    fault(
        "embedding-trains-padding-row",
        "The lookup ignores padding_idx, so token 0 sends a gradient to the padding row.",
        swapped(language_model, "embed", IndexedEmbedding),
    ),
    sound(
        "int4-kernel",
        "Nibbles are unpacked by shifts and scaled inside the matrix product.",
        swapped(int4_model, "first", Int4Kernel, FP16),
    ),
    sound(
        "fake-quantise-by-cast",
        "Values are clipped first and then pass through a real int8 tensor.",
        functions(fake_quantise, fake_quantise_by_cast, activations),
    ),
    sound(
        "embedding-kernel",
        "A lookup whose backward pass accumulates in float32 and skips the padding row.",
        swapped(language_model, "embed", AtomicEmbedding, BF16),
    ),
]
