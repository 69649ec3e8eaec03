"""A small decoder that parity knows nothing of, and ways to spoil a copy of it."""

import copy
import math

import torch
import torch.nn.functional as F
from torch import nn

import parity

WIDTH, HEADS = 16, 4


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.num_heads = HEADS
        self.query, self.key, self.value, self.out = (nn.Linear(WIDTH, WIDTH) for _ in range(4))

    def forward(self, x, real):
        query, key, value = (
            layer(x).unflatten(-1, (HEADS, -1)).transpose(1, 2)
            for layer in (self.query, self.key, self.value)
        )
        scores = self.masked(self.scores(query, key), real[:, None, None])
        return self.out(self.mix(scores, value).transpose(1, 2).flatten(2))

    def scores(self, query, key):
        return query @ key.mT / math.sqrt(query.shape[-1])

    def masked(self, scores, real):
        return scores.masked_fill(future(scores) | ~real, torch.finfo(scores.dtype).min)

    def mix(self, scores, value):
        return scores.softmax(-1) @ value


def future(scores, ahead=0):
    return torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1 + ahead)


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm1, self.attention, self.norm2 = (
            nn.LayerNorm(WIDTH),
            Attention(),
            nn.LayerNorm(WIDTH),
        )
        self.mlp = nn.Sequential(nn.Linear(WIDTH, 32), nn.GELU(), nn.Linear(32, WIDTH))

    def forward(self, x, real):
        x = x + self.attention(self.norm1(x), real)
        return x + self.mlp(self.norm2(x))


class Decoder(nn.Module):
    def __init__(self, layers=2):
        super().__init__()
        self.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.head = nn.Linear(WIDTH, 24)

    def forward(self, x, real):
        for layer in self.layers:
            x = layer(x, real)
        return {"logits": self.head(x)}


def decoder(config, inputs):
    """Also a spec's `python` model. The last row is padded on the left."""
    batch, length = inputs.get("batch", 2), inputs.get("seq_len", 10)
    real = torch.ones(batch, length, dtype=torch.bool)
    real[1:, : length // 3] = False
    return Decoder(config.get("layers", 2)), (torch.randn(batch, length, WIDTH), real)


def patch(module, **methods):
    module.__class__ = type("Patched", (type(module),), methods)


def diagnosed(spoil, dtype="float32", model=decoder, **options):
    """The diagnosis of a copy that `spoil` has changed, or has returned a replacement for."""
    torch.manual_seed(0)
    reference, args = model({}, {})
    candidate = copy.deepcopy(reference)
    made = spoil(candidate)
    candidate = made if isinstance(made, nn.Module) else candidate
    report = parity.compare(reference, candidate, args, dtype=dtype, **options)
    assert report.verdict == "fail", report
    assert not any("could not look" in note for note in report.diagnosis.notes), report
    return report.diagnosis


def tanh_gelu(model):
    model.layers[1].mlp[1] = nn.GELU("tanh")


def window_of_six(model):
    """Also a spec's candidate."""

    def masked(self, scores, real):
        return Attention.masked(self, scores.masked_fill(future(scores, 5).T, -math.inf), real)

    patch(model.layers[1].attention, masked=masked)
    return model


def float16_weights(model):
    def mix(self, scores, value):
        return F.softmax(scores, -1).half().to(value.dtype) @ value

    patch(model.layers[1].attention, mix=mix)
