"""Ports of a rotary decoder, which parity sees as an unknown module."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.detection.catalogue import decoder
from benchmarks.detection.catalogue.pieces import stored_in, wide
from benchmarks.detection.entries import Cause, Family, Kind, Patch

FAMILY = Family(name="rotary-decoder", unknown=decoder.example, inputs={"batch": 2, "seq_len": 24})
fault, sound = FAMILY.fault, FAMILY.sound
ATTENTION, EVERY_ATTENTION = "layers.1.attention", "layers.*.attention"


class Attention(Patch, decoder.Attention):
    pass


class RMSNorm(Patch, decoder.RMSNorm):
    pass


def _linear(weight):
    layer = nn.Linear(*reversed(weight.shape), bias=False, dtype=weight.dtype)
    layer.load_state_dict({"weight": weight})
    return layer


@sound(EVERY_ATTENTION)
class PackedOnTheFusedKernel(Attention):
    """One wqkv weight, and torch's fused kernel with grouped heads."""

    def __init__(self, plain):
        super().__init__(plain)
        parts = [self._modules.pop(name).weight for name in ("wq", "wk", "wv")]
        self.wqkv, self.widths = _linear(torch.cat(parts)), [len(part) for part in parts]

    def project(self, x):
        return self.wqkv(x).split(self.widths, -1)

    def attend(self, q, k, v, visible):
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)


@sound(EVERY_ATTENTION)
class ComplexRotation(Attention):
    """Pairs are rotated as complex numbers."""

    def rotate(self, x, angles):
        pairs = torch.view_as_complex(x.float().unflatten(-1, (-1, 2)).contiguous())
        turned = pairs * torch.polar(torch.ones_like(angles), angles)
        return torch.view_as_real(turned).flatten(-2).to(x)


class _Halves(Attention):
    def rotate(self, x, angles):
        (first, second), cos, sin = x.chunk(2, -1), angles.cos().to(x), angles.sin().to(x)
        return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


@sound(EVERY_ATTENTION)
class HalvesWithPermutedWeights(_Halves):
    """Transformers' convention, with the rows of wq and wk permuted to suit it."""

    def __init__(self, plain):
        super().__init__(plain)
        for name in ("wq", "wk"):
            rows = getattr(self, name).weight.unflatten(0, (-1, self.head_dim // 2, 2))
            setattr(self, name, _linear(rows.transpose(1, 2).flatten(0, 2)))


@sound(EVERY_ATTENTION)
class QueriesInChunks(Attention):
    """Eight queries at a time, against the keys so far."""

    def attend(self, q, k, v, visible):
        chunks = []
        for start in range(0, q.shape[2], 8):
            rows, seen = slice(start, start + 8), slice(start + 8)
            parts = q[:, :, rows], k[:, :, seen], v[:, :, seen], visible[rows, seen]
            chunks.append(super().attend(*parts))
        return torch.cat(chunks, 2)


@sound("layers.*")
def norm_folded_into_the_mlp(block):
    """The norm's weight is multiplied into a packed gate and up projection."""

    class Folded(nn.Module):
        def __init__(self, norm, mlp):
            super().__init__()
            self.gate_up = _linear(torch.cat([mlp.w1.weight, mlp.w3.weight]) * norm.weight)
            self.down, self.eps = mlp.w2, norm.eps

        def forward(self, x):
            gate, up = self.gate_up(F.rms_norm(x, x.shape[-1:], eps=self.eps)).chunk(2, -1)
            return self.down(F.silu(gate) * up)

    block.feed_forward, block.ffn_norm = Folded(block.ffn_norm, block.feed_forward), nn.Identity()


@sound()
class WideResidual(Patch):
    """The residual stream stays in float32."""

    def forward(self, tokens):
        x, dtype = wide(self.tok_embeddings(tokens)), self.norm.weight.dtype
        for layer in self.layers:
            x = x + layer.attention(layer.attention_norm(x).to(dtype))
            x = x + layer.feed_forward(layer.ffn_norm(x).to(dtype))
        return self.output(self.norm(x).to(dtype))


@fault(Kind.POSITIONS, ATTENTION)
class HalvesWithoutPermuting(_Halves):
    """Transformers' convention on the original weights."""


@fault(Kind.OPTION, ATTENTION)
def default_theta(attention):
    """10,000 in the place of the model's 500,000."""
    attention.theta = 10_000.0


@fault(Kind.MASK, ATTENTION, threshold=17)
def window_one_too_wide(attention):
    """The window counts 16 keys besides the query's own."""
    attention.window += 1


@fault(Kind.RANGE, ATTENTION, cause=Cause.NARROW_INTERMEDIATE, dtypes=("float32", "float16"))
class AnglesInBfloat16(Attention):
    """The angles are rounded before their sines are taken."""

    def angles(self, positions):
        return stored_in(super().angles(positions), torch.bfloat16)


@fault(Kind.FROZEN, ATTENTION, threshold=33)
class RotaryTableWraps(Attention):
    """The table has the 32 rows that it was exported with, and wraps around."""

    def angles(self, positions):
        return super().angles(positions % 32)


@fault(Kind.BACKWARD, ATTENTION)
class BackwardRotatesForwards(Attention):
    """The backward pass reuses the forward kernel without negating the sines."""

    def rotate(self, x, angles):
        backwards = super().rotate(x, -angles)
        return super().rotate(x, angles).detach() + (backwards - backwards.detach())


@fault(Kind.OPTION, "output")
class LogitCapDropped(Patch):
    """A fused head with no cap."""

    def forward(self, x):
        return F.linear(x, self.weight)


@fault(Kind.FORMULA, "layers.0.ffn_norm", cause=Cause.EPSILON)
def larger_epsilon(norm):
    """1e-5 for 1e-6."""
    norm.eps = 1e-5


@fault(Kind.FORMULA, "norm")
class EpsilonOutsideTheRoot(RMSNorm):
    """x / (rms + eps)."""

    def normalise(self, x):
        return x / (x.square().mean(-1, keepdim=True).sqrt() + self.eps)


@fault(Kind.REWRITE, "layers.1.attention_norm")
class InferenceNormLosesItsWeight(RMSNorm):
    """Under no_grad a multiplication by what were ones is optimised away."""

    def forward(self, x):
        return super().forward(x) if torch.is_grad_enabled() else self.normalise(x.float()).to(x)


@fault(Kind.WEIGHTS, "layers.0.feed_forward", cause=Cause.SWAPPED_WEIGHTS)
class GateAndUpSwapped(Patch):
    """The activation goes on the other projection."""

    def forward(self, x):
        return self.w2(F.silu(self.w3(x)) * self.w1(x))


@fault(Kind.SIZE, "layers.1.feed_forward")
class LastRowOfATileSkipped(Patch):
    """Tokens go in tiles of 32, and a partial tile's bound is one short."""

    def forward(self, x):
        rows = decoder.FeedForward.forward(self, x).flatten(0, 1)
        done = len(rows) - bool(len(rows) % 32)
        return F.pad(rows[:done], (0, 0, 0, len(rows) - done)).view_as(x)
