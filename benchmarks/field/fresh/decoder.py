"""A two-layer decoder, the reference for the entries about transformer parts."""

import torch
from torch import nn
from torch.nn import functional

from .build import gain, linear

WIDTH, HEAD, VOCABULARY = 32, 8, 96


class RMSNorm(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(gain(WIDTH))
        self.eps = 1e-6

    def forward(self, x):
        wide = x.float()
        wide = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * wide.to(x.dtype)


def rotate_half(x):
    first, second = x.chunk(2, -1)
    return torch.cat([-second, first], -1)


class Rotary(nn.Module):
    def angles(self, positions):
        frequencies = 10000.0 ** (-torch.arange(0, HEAD, 2, dtype=torch.float32) / HEAD)
        return positions[:, None, :, None].float() * frequencies

    def tables(self, positions):
        angles = self.angles(positions).repeat(1, 1, 1, 2)
        return angles.cos(), angles.sin()

    def forward(self, x, positions):
        cos, sin = self.tables(positions)
        return x * cos.to(x.dtype) + rotate_half(x) * sin.to(x.dtype)


def share_heads(x, q):
    return x.repeat_interleave(q.shape[1] // x.shape[1], 1)


def attend(q, k, v, allowed):
    scores = q @ share_heads(k, q).mT * q.shape[-1] ** -0.5
    return scores.masked_fill(~allowed, -torch.inf).softmax(-1) @ share_heads(v, q)


class Core(nn.Module):
    """Causal grouped-query attention in a sliding window. A token always sees itself."""

    window = 96

    def allowed(self, mask):
        index = torch.arange(mask.shape[-1])
        distance = index[:, None] - index
        near = (distance >= 0) & (distance < self.window)
        return near & (mask.bool()[:, None, None, :] | (distance == 0))

    def forward(self, q, k, v, mask):
        return attend(q, k, v, self.allowed(mask))


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.q = linear(WIDTH, WIDTH)
        self.k = linear(WIDTH, WIDTH // 2)
        self.v = linear(WIDTH, WIDTH // 2)
        self.rotary = Rotary()
        self.core = Core()
        self.out = linear(WIDTH, WIDTH)

    def forward(self, x, mask, positions):
        q, k, v = (p(x).unflatten(-1, (-1, HEAD)).transpose(1, 2) for p in (self.q, self.k, self.v))
        mixed = self.core(self.rotary(q, positions), self.rotary(k, positions), v, mask)
        return self.out(mixed.transpose(1, 2).flatten(2))


class SwiGLU(nn.Module):
    def forward(self, gate, up):
        return functional.silu(gate) * up


class MLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate = linear(WIDTH, 2 * WIDTH)
        self.up = linear(WIDTH, 2 * WIDTH)
        self.act = SwiGLU()
        self.down = linear(2 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(self.act(self.gate(x), self.up(x)))


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.attn_norm = RMSNorm()
        self.attn = Attention()
        self.mlp_norm = RMSNorm()
        self.mlp = MLP()

    def forward(self, x, mask, positions):
        x = x + self.attn(self.attn_norm(x), mask, positions)
        return x + self.mlp(self.mlp_norm(x))


class Decoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([Layer(), Layer()])
        self.norm = RMSNorm()

    def forward(self, x, mask=None, positions=None):
        if mask is None:
            mask = torch.ones(x.shape[:2], dtype=torch.bool)
        if positions is None:
            positions = torch.arange(x.shape[1])[None]
        for layer in self.layers:
            x = layer(x, mask, positions)
        return self.norm(x)


class LanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH, padding_idx=0)
        self.decoder = Decoder()
        self.head = linear(WIDTH, VOCABULARY)
        self.loss = nn.CrossEntropyLoss()

    def forward(self, tokens, labels):
        logits = self.head(self.decoder(self.embed(tokens)))
        return self.loss(logits.flatten(0, 1), labels.flatten())


def plain():
    return Decoder(), (torch.randn(2, 16, WIDTH),)


def padded():
    mask = torch.arange(16) < torch.tensor([[16], [11]])
    return Decoder(), (torch.randn(2, 16, WIDTH), mask)


def positioned():
    model, args = padded()
    return model, (*args, torch.arange(16).repeat(2, 1))


def language_model():
    tokens = 1 + torch.randperm(VOCABULARY - 1)[:24].reshape(2, 12)
    return LanguageModel(), (tokens, torch.randint(VOCABULARY, (2, 12)))
