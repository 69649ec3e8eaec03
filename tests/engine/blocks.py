"""Small modules that the engine knows nothing about."""

import copy

import torch
from torch import nn
from torch.nn import functional

WIDTH, HEADS = 16, 2


def heads(tensor):
    return tensor.unflatten(-1, (HEADS, -1)).transpose(1, 2)


def twin(function):
    """The same function as other code. Two sides with the very same code prove nothing."""
    return lambda *args, **kwargs: function(*args, **kwargs)


class Block(nn.Module):
    """Self-attention, a residual and a norm. `mask` is true at real positions."""

    def __init__(self, causal=False, dropout=0.0):
        super().__init__()
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))
        self.norm, self.drop, self.causal = nn.LayerNorm(WIDTH), nn.Dropout(dropout), causal

    def project(self, x):
        return self.query(x), self.key(x), self.value(x)

    def visible(self, length, mask):
        visible = torch.ones(length, length, dtype=torch.bool)
        visible = visible.tril() if self.causal else visible
        return visible if mask is None else visible & mask[:, None, None, :]

    def attend(self, q, k, v, visible):
        scores = q @ k.mT * q.shape[-1] ** -0.5
        return scores.masked_fill(~visible, torch.finfo(q.dtype).min).softmax(-1) @ v

    def forward(self, x, mask=None):
        mixed = self.attend(*map(heads, self.project(x)), self.visible(x.shape[1], mask))
        return self.norm(x + self.drop(self.out(mixed.transpose(1, 2).flatten(2))))


class Fused(Block):
    """One transposed product for queries, keys and values, and torch's attention kernel."""

    def __init__(self, block):
        nn.Module.__init__(self)
        parts = block.query, block.key, block.value
        self.packed = nn.Parameter(torch.cat([part.weight.detach() for part in parts]).T.clone())
        self.packed_bias = nn.Parameter(torch.cat([part.bias.detach() for part in parts]))
        self.out, self.norm, self.drop = copy.deepcopy((block.out, block.norm, block.drop))
        self.causal = block.causal

    def project(self, x):
        return (x @ self.packed + self.packed_bias).chunk(3, -1)

    def attend(self, q, k, v, visible):
        return functional.scaled_dot_product_attention(q, k, v, visible)


class NoFloat64(nn.Module):
    """Like a kernel that exists only for narrower dtypes."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, *rest):
        if x.dtype == torch.float64:
            raise TypeError("no float64 kernel")
        return self.inner(x, *rest)


class OnlyBfloat16(NoFloat64):
    def forward(self, x, *rest):
        if x.dtype != torch.bfloat16:
            raise TypeError("bfloat16 only")
        return self.inner(x, *rest)


def block(seed=0, **options):
    torch.manual_seed(seed)
    return Block(**options)


def activations(batch=2, length=12):
    return torch.randn(batch, length, WIDTH, generator=torch.Generator().manual_seed(1))


def padding(side="right"):
    mask = torch.ones(2, 12, dtype=torch.bool)
    mask[1, 8:] = False
    return mask if side == "right" else mask.flip(1)


def variant(module, **methods):
    """A copy of `module` with some methods replaced."""
    twin = copy.deepcopy(module)
    twin.__class__ = type("Variant", (type(module),), methods)
    return twin


def scale_gradient(tensor, factor):
    return tensor.detach() + (tensor - tensor.detach()) * factor
