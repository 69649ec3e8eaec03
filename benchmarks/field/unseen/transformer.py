"""Small reference transformers, in eager PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .recipes import Workload

WIDTH, HEADS, HEAD_DIM, VOCAB = 128, 4, 32, 300


def linear(fan_in: int, fan_out: int, *, bias: bool = False, gain: float = 1.0) -> nn.Linear:
    layer = nn.Linear(fan_in, fan_out, bias=bias)
    nn.init.normal_(layer.weight, std=gain * fan_in**-0.5)
    if bias:
        nn.init.normal_(layer.bias, std=0.1)
    return layer


def layer_norm() -> nn.LayerNorm:
    norm = nn.LayerNorm(WIDTH)
    nn.init.normal_(norm.weight, mean=1.0, std=0.15)
    nn.init.normal_(norm.bias, std=0.1)
    return norm


def split_heads(x: Tensor, size: int = HEAD_DIM) -> Tensor:
    return x.reshape(*x.shape[:-1], -1, size).transpose(1, 2)


def merge_heads(x: Tensor) -> Tensor:
    return x.transpose(1, 2).flatten(2)


class RMSNorm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(1 + 0.15 * torch.randn(WIDTH))
        self.eps = 1e-6

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        unit = wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + self.eps)
        return self.weight * unit.to(x.dtype)


def rotary_angles(positions: Tensor) -> Tensor:
    steps = torch.arange(0, HEAD_DIM, 2, dtype=torch.float32) / HEAD_DIM
    return torch.outer(positions.float(), torch.pow(10000.0, -steps))


class Rotary(nn.Module):
    """Rotates channel i with channel i + HEAD_DIM / 2."""

    def forward(self, x: Tensor) -> Tensor:
        angles = rotary_angles(torch.arange(x.shape[-2]))
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        low, high = x.chunk(2, -1)
        return torch.cat((low * cos - high * sin, high * cos + low * sin), -1)


class Attention(nn.Module):
    """Causal attention has rotary embeddings and two query heads for each key head."""

    def __init__(self, *, causal: bool, window: int = 0, cap: float = 0.0) -> None:
        super().__init__()
        self.causal, self.window, self.cap = causal, window, cap
        self.group = 2 if causal else 1
        self.q = linear(WIDTH, WIDTH, bias=not causal, gain=2.0 if cap else 1.0)
        self.k = linear(WIDTH, WIDTH // self.group, bias=not causal)
        self.v = linear(WIDTH, WIDTH // self.group, bias=not causal)
        self.o = linear(WIDTH, WIDTH, bias=not causal, gain=0.7)
        self.rope = Rotary() if causal else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        q = self.rope(split_heads(self.q(x)))
        k = self.rope(split_heads(self.k(x))).repeat_interleave(self.group, 1)
        v = split_heads(self.v(x)).repeat_interleave(self.group, 1)
        scores = q @ k.mT * HEAD_DIM**-0.5
        if self.cap:
            scores = self.cap * torch.tanh(scores / self.cap)
        if self.causal:
            positions = torch.arange(x.shape[1])
            age = positions[:, None] - positions
            hidden = (age < 0) | (age >= (self.window or x.shape[1]))
            scores = scores.masked_fill(hidden, -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(x.dtype)
        out: Tensor = self.o(merge_heads(weights @ v))
        return out


class GatedMLP(nn.Module):
    def __init__(self, hidden: int = 264) -> None:
        super().__init__()
        self.gate = linear(WIDTH, hidden)
        self.up = linear(WIDTH, hidden)
        self.down = linear(hidden, WIDTH, gain=0.7)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(F.silu(self.gate(x)) * self.up(x))
        return out


class MLP(nn.Module):
    def __init__(self, dropout: float) -> None:
        super().__init__()
        self.up = linear(WIDTH, 256, bias=True)
        self.act = nn.GELU()
        self.drop = nn.Dropout(dropout)
        self.down = linear(256, WIDTH, bias=True, gain=0.7)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.down(self.drop(self.act(self.up(x))))
        return out


class Block(nn.Module):
    def __init__(
        self, norm1: nn.Module, attn: nn.Module, norm2: nn.Module, mlp: nn.Module, scale: float = 1
    ) -> None:
        super().__init__()
        self.norm1, self.attn, self.norm2, self.mlp = norm1, attn, norm2, mlp
        self.scale = scale

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.attn(self.norm1(x))
        out: Tensor = x + self.scale * self.mlp(self.norm2(x))
        return out


class Decoder(nn.Module):
    def __init__(self, depth: int, window: int = 0, cap: float = 0.0, std: float = 1.0) -> None:
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDTH)
        nn.init.normal_(self.embed.weight, std=std)
        self.layers = nn.Sequential()
        for _ in range(depth):
            attn = Attention(causal=True, window=window, cap=cap)
            self.layers.append(Block(RMSNorm(), attn, RMSNorm(), GatedMLP()))
        self.norm = RMSNorm()
        self.head: nn.Module = linear(WIDTH, VOCAB)

    def forward(self, tokens: Tensor) -> Tensor:
        logits: Tensor = self.head(self.norm(self.layers(self.embed(tokens))))
        return logits


class Encoder(nn.Module):
    def __init__(self, depth: int, scale: float, dropout: float) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(depth):
            attn = Attention(causal=False)
            self.layers.append(Block(layer_norm(), attn, layer_norm(), MLP(dropout), scale))
        self.norm = layer_norm()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(self.layers(x))
        return out


def decoder(
    depth: int, length: int = 50, window: int = 0, cap: float = 0.0, std: float = 1.0
) -> Workload:
    return Workload(Decoder(depth, window, cap, std), (torch.randint(VOCAB, (2, length)),))


def encoder(depth: int, length: int = 50, scale: float = 1.0, dropout: float = 0.0) -> Workload:
    model = Encoder(depth, scale, dropout)
    return Workload(model, (torch.randn(2, length, WIDTH),), train=dropout > 0)
