"""The reference transformers, and the layers that other references share with them."""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .planting import Hosted

WIDTH = 64
HEAD = 16
VOCABULARY = 128


def wide(x: Tensor) -> Tensor:
    """At least float32, so that a float64 run stays in float64."""
    return x.to(torch.promote_types(x.dtype, torch.float32))


class RMSNorm(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        h = wide(x)
        return (h * (h.square().mean(-1, keepdim=True) + self.eps).rsqrt() * self.weight).to(x)


class Rotary(nn.Module):
    """Rotates half against half, with dynamic NTK scaling past `trained_length` if it is set."""

    def __init__(self, trained_length: int | None) -> None:
        super().__init__()
        self.trained_length = trained_length

    def base(self, positions: Tensor) -> float:
        if self.trained_length is None:
            return 10000.0
        stretch = max(1.0, (int(positions.max()) + 1) / self.trained_length)
        return float(10000.0 * (4 * stretch - 3) ** (HEAD / (HEAD - 2)))

    def phases(self, positions: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        exponents = torch.arange(0, HEAD, 2, dtype=dtype, device=positions.device) / HEAD
        angles = positions.to(dtype)[..., None] * self.base(positions) ** -exponents
        return angles.cos(), angles.sin()

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        a, b = wide(x).chunk(2, -1)
        cos, sin = self.phases(positions.unsqueeze(-2), a.dtype)
        return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x)


class Core(nn.Module):
    """Grouped-query attention, causal if it has a window. A query with no keys gives zero."""

    def __init__(self, window: int | None) -> None:
        super().__init__()
        self.window = window

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        k, v = (wide(t).repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        allowed = mask.bool()[:, None, None, :]
        if self.window is not None:
            steps = torch.arange(q.shape[2], device=q.device)
            distance = steps[:, None] - steps
            allowed = allowed & (distance >= 0) & (distance < self.window)
        scores: Tensor = wide(q) @ k.mT * HEAD**-0.5
        weights = scores.masked_fill(~allowed, torch.finfo(scores.dtype).min).softmax(-1)
        return ((weights * allowed) @ v).to(q)


class Attention(nn.Module):
    def __init__(self, kv_heads: int, window: int | None, rotary: Rotary | None) -> None:
        super().__init__()
        self.query = nn.Linear(WIDTH, WIDTH, bias=False)
        self.key = nn.Linear(WIDTH, kv_heads * HEAD, bias=False)
        self.value = nn.Linear(WIDTH, kv_heads * HEAD, bias=False)
        self.rotary = rotary
        self.core = Core(window)
        self.out = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, mask: Tensor, positions: Tensor | None = None) -> Tensor:
        q, k, v = (
            project(x).unflatten(-1, (-1, HEAD)).transpose(1, 2)
            for project in (self.query, self.key, self.value)
        )
        if self.rotary is not None:
            q, k = self.rotary(q, positions), self.rotary(k, positions)
        out: Tensor = self.out(self.core(q, k, v, mask).transpose(1, 2).flatten(2))
        return out


class SwiGLU(nn.Module):
    def forward(self, gate: Tensor, up: Tensor) -> Tensor:
        return (F.silu(wide(gate)) * up).to(gate)


class DecoderLayer(nn.Module):
    def __init__(self, trained_length: int | None) -> None:
        super().__init__()
        self.attention_norm = RMSNorm(WIDTH)
        self.attention = Attention(2, 8, Rotary(trained_length))
        self.mlp_norm = RMSNorm(WIDTH)
        self.gate = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.up = nn.Linear(WIDTH, 2 * WIDTH, bias=False)
        self.act = SwiGLU()
        self.down = nn.Linear(2 * WIDTH, WIDTH, bias=False)

    def forward(self, x: Tensor, positions: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), x.new_ones(x.shape[:2]), positions)
        h = self.mlp_norm(x)
        out: Tensor = x + self.down(self.act(self.gate(h), self.up(h)))
        return out


class Head(nn.Linear):
    """A kind of its own, so that a kernel can replace it and no other projection."""


class Decoder(nn.Module):
    def __init__(self, depth: int = 2, trained_length: int | None = None) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCABULARY, WIDTH)
        self.layers = nn.ModuleList(DecoderLayer(trained_length) for _ in range(depth))
        self.norm = RMSNorm(WIDTH)
        self.head = Head(WIDTH, VOCABULARY, bias=False)

    def forward(self, tokens: Tensor, positions: Tensor) -> Tensor:
        x = self.embed(tokens)
        for layer in self.layers:
            x = layer(x, positions)
        logits: Tensor = self.head(self.norm(x))
        return logits


class EncoderLayer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.attention_norm = nn.LayerNorm(WIDTH)
        self.attention = Attention(WIDTH // HEAD, None, None)
        self.mlp_norm = nn.LayerNorm(WIDTH)
        self.up = nn.Linear(WIDTH, 2 * WIDTH)
        self.act = nn.GELU()
        self.down = nn.Linear(2 * WIDTH, WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        x = x + self.attention(self.attention_norm(x), mask)
        out: Tensor = x + self.down(self.act(self.up(self.mlp_norm(x))))
        return out


class Encoder(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.ModuleList(EncoderLayer() for _ in range(depth))
        self.norm = nn.LayerNorm(WIDTH)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, mask)
        out: Tensor = self.norm(x)
        return out


def decoder(
    dtype: torch.dtype = torch.float32, depth: int = 2, trained_length: int | None = None
) -> Hosted:
    inputs = torch.randint(VOCABULARY, (2, 16)), torch.arange(16).repeat(2, 1)
    return Decoder(depth, trained_length).to(dtype), inputs


def encoder(dtype: torch.dtype = torch.float32, depth: int = 2) -> Hosted:
    mask = torch.arange(16) < torch.tensor([[16], [12]])
    return Encoder(depth).to(dtype), (torch.randn(2, 16, WIDTH).to(dtype), mask)
