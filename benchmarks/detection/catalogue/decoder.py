"""A small decoder with rotary positions, grouped heads, a window and capped logits."""

import torch
import torch.nn.functional as F
from torch import nn


class RMSNorm(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.eps = 1e-6
        self.weight = nn.Parameter(torch.ones(width))

    def forward(self, x):
        return self.normalise(x.float()).type_as(x) * self.weight

    def normalise(self, x):
        return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + self.eps)


class Attention(nn.Module):
    def __init__(self, width, heads, kv_heads, window):
        super().__init__()
        self.head_dim, self.group, self.window = width // heads, heads // kv_heads, window
        self.theta = 500_000.0
        self.wq = nn.Linear(width, width, bias=False)
        self.wk = nn.Linear(width, kv_heads * self.head_dim, bias=False)
        self.wv = nn.Linear(width, kv_heads * self.head_dim, bias=False)
        self.wo = nn.Linear(width, width, bias=False)

    def forward(self, x):
        q, k, v = (t.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for t in self.project(x))
        positions = torch.arange(x.shape[1], device=x.device)
        angles = self.angles(positions)
        q, k = self.rotate(q, angles), self.rotate(k, angles)
        distance = positions[:, None] - positions
        heads = self.attend(q, k, v, (distance >= 0) & (distance < self.window))
        return self.wo(heads.transpose(1, 2).flatten(2))

    def project(self, x):
        return self.wq(x), self.wk(x), self.wv(x)

    def angles(self, positions):
        steps = torch.arange(0, self.head_dim, 2, device=positions.device).float()
        return torch.outer(positions.float(), self.theta ** (-steps / self.head_dim))

    def rotate(self, x, angles):
        """Neighbouring features make a pair."""
        even, odd, cos, sin = x[..., ::2].float(), x[..., 1::2].float(), angles.cos(), angles.sin()
        return torch.stack([even * cos - odd * sin, odd * cos + even * sin], -1).flatten(-2).to(x)

    def attend(self, q, k, v, visible):
        k, v = (t.repeat_interleave(self.group, 1) for t in (k, v))
        scores = (q @ k.mT * self.head_dim**-0.5).masked_fill(~visible, -torch.inf)
        return scores.float().softmax(-1).type_as(q) @ v


class FeedForward(nn.Module):
    def __init__(self, width, inner):
        super().__init__()
        self.w1 = nn.Linear(width, inner, bias=False)
        self.w3 = nn.Linear(width, inner, bias=False)
        self.w2 = nn.Linear(inner, width, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x))


class Block(nn.Module):
    def __init__(self, width, window):
        super().__init__()
        self.attention_norm, self.attention = RMSNorm(width), Attention(width, 4, 2, window)
        self.ffn_norm, self.feed_forward = RMSNorm(width), FeedForward(width, 2 * width)

    def forward(self, x):
        x = x + self.attention(self.attention_norm(x))
        return x + self.feed_forward(self.ffn_norm(x))


class Head(nn.Linear):
    cap = 30.0

    def forward(self, x):
        return self.cap * torch.tanh(super().forward(x) / self.cap)


class Decoder(nn.Module):
    def __init__(self, vocabulary=97, width=32, layers=2, window=16):
        super().__init__()
        self.tok_embeddings = nn.Embedding(vocabulary, width)
        self.layers = nn.ModuleList(Block(width, window) for _ in range(layers))
        self.norm, self.output = RMSNorm(width), Head(width, vocabulary, bias=False)
        for weight in self.parameters():
            if weight.ndim == 2:
                nn.init.normal_(weight, std=0.02)

    def forward(self, tokens):
        x = self.tok_embeddings(tokens)
        for layer in self.layers:
            x = layer(x)
        return self.output(self.norm(x))


def example(config, inputs):
    model = Decoder(**config)
    shape = (inputs["batch"], inputs["seq_len"])
    return model, (torch.randint(model.tok_embeddings.num_embeddings, shape),)
