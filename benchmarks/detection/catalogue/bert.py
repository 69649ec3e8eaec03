"""Ports of BERT's attention block."""

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.detection.catalogue.pieces import stored_in, wide, with_scaled_gradient
from benchmarks.detection.entries import Cause, Family, Kind, Patch
from parity.models.bert_attention.fused import FusedSelfAttention

FAMILY = Family(
    name="bert-attention",
    config={"hidden_size": 32, "num_attention_heads": 4},
    inputs={"batch": 2, "seq_len": 12},
)
fault, sound = FAMILY.fault, FAMILY.sound
NORM = "output.LayerNorm"


class SelfAttention(Patch):
    def forward(self, hidden_states, attention_mask=None, **unused):
        query, key, value = (
            part.unflatten(-1, (self.num_attention_heads, -1)).transpose(1, 2)
            for part in self.project(hidden_states)
        )
        scores = self.scores(query, key)
        if attention_mask is not None:
            scores = self.masked(scores, attention_mask)
        return self.merge(self.weights(scores) @ value), None

    def project(self, hidden):
        return self.query(hidden), self.key(hidden), self.value(hidden)

    def scores(self, query, key):
        return query @ key.mT * self.attention_head_size**-0.5

    def masked(self, scores, mask):
        return scores + mask

    def weights(self, scores):
        return self.dropout(scores.softmax(-1))

    def merge(self, heads):
        return heads.transpose(1, 2).flatten(2)


class LayerNorm(Patch):
    def forward(self, hidden):
        normal = self.normalise(wide(hidden) - wide(hidden).mean(-1, keepdim=True))
        return (normal * self.weight + self.bias).to(hidden.dtype)

    def normalise(self, centred):
        return centred * (centred.square().mean(-1, keepdim=True) + self.eps).rsqrt()


@sound("self")
def packed_projection(plain):
    """One (in, out) weight for queries, keys and values."""
    return FusedSelfAttention(plain)


@sound("self")
class ScaleFoldedIntoQueries(SelfAttention):
    """The query weights are stored already scaled."""

    def __init__(self, plain):
        super().__init__(plain)
        scale = self.attention_head_size**-0.5
        self.query_weight = nn.Parameter(self.query.weight.detach() * scale)
        self.query_bias = nn.Parameter(self.query.bias.detach() * scale)
        del self.query

    def project(self, hidden):
        query = F.linear(hidden, self.query_weight, self.query_bias)
        return query, self.key(hidden), self.value(hidden)

    def scores(self, query, key):
        return query @ key.mT


@sound("self")
class KeyBiasLeftOut(SelfAttention):
    """It adds the same to every score of a row, so the softmax cancels it."""

    def project(self, hidden):
        return self.query(hidden), F.linear(hidden, self.key.weight), self.value(hidden)


@sound("self")
class Unpadded(SelfAttention):
    """Each row runs on its real tokens alone, and padded positions get zeros."""

    def forward(self, hidden_states, attention_mask=None, **unused):
        if attention_mask is None:
            return super().forward(hidden_states)
        output = torch.zeros_like(hidden_states)
        for row, (hidden, mask) in enumerate(zip(hidden_states, attention_mask, strict=True)):
            real = mask[0].amax(0) > -1e3
            bias = mask[0].expand(len(real), -1)[real][:, real]
            output[row, real] = super().forward(hidden[None, real], bias)[0][0]
        return output, None


@sound(NORM)
class NormByHand(LayerNorm):
    """Two passes in float32."""


@sound("output.dense")
class SplitReduction(Patch):
    """The product is summed over four pieces, as on four tensor-parallel ranks."""

    def forward(self, hidden):
        pieces = zip(hidden.chunk(4, -1), self.weight.chunk(4, 1), strict=True)
        return sum(F.linear(part, weight) for part, weight in pieces) + self.bias


@sound("self", mode="train")
class DropoutByHand(SelfAttention):
    """The same rate and scaling, from uniform draws."""

    def weights(self, scores):
        weights, rate = scores.softmax(-1), self.dropout.p
        if not self.training:
            return weights
        return weights * (torch.rand(weights.shape, device=weights.device) >= rate) / (1 - rate)


@fault(Kind.FORMULA, NORM, cause=Cause.EPSILON)
def default_epsilon(norm):
    """Torch's 1e-5 in the place of BERT's 1e-12."""
    norm.eps = 1e-5


@fault(Kind.FORMULA, NORM)
class UnbiasedVariance(LayerNorm):
    """torch.var divides by n - 1."""

    def normalise(self, centred):
        return centred * (centred.var(-1, keepdim=True) + self.eps).rsqrt()


@fault(Kind.RANGE, NORM, cause=Cause.NARROW_INTERMEDIATE, dtypes=("float16",))
class SquaresOverflow(LayerNorm):
    """The sum of squares is taken in float16, which activations of about 45 overflow."""

    def forward(self, hidden):
        centred = hidden - hidden.mean(-1, keepdim=True)
        variance = centred.square().sum(-1, keepdim=True) / hidden.shape[-1]
        return centred * (wide(variance) + self.eps).rsqrt().to(hidden) * self.weight + self.bias


@fault(Kind.OPTION, NORM, checks=("forward",))
class NormWeightsIgnored(LayerNorm):
    """An inference kernel with no weight or bias, which are still 1 and 0."""

    def forward(self, hidden):
        return F.layer_norm(hidden, self.normalized_shape, eps=self.eps)


@fault(Kind.BACKWARD, NORM, cause=Cause.DETACHED_GRADIENT)
class VarianceDetached(LayerNorm):
    """The backward pass takes the variance for a constant."""

    def normalise(self, centred):
        return centred * (centred.detach().square().mean(-1, keepdim=True) + self.eps).rsqrt()


@fault(Kind.MASK, "self", cause=Cause.FINITE_MASK)
class MaskOfMinusTen(SelfAttention):
    """Hidden keys keep a weight of exp(-10)."""

    def masked(self, scores, mask):
        return scores + mask.clamp(min=-10)


@fault(Kind.MASK, "self", cause=Cause.PADDING_IGNORED)
class MaskIgnored(SelfAttention):
    """The mask is accepted and never used."""

    def masked(self, scores, mask):
        return scores


@fault(Kind.SHORTCUT, "self", cause=Cause.PADDING_IGNORED)
class MaskSkippedIfLastKeyIsReal(SelfAttention):
    """Looks for padding in the last column alone."""

    def masked(self, scores, mask):
        flags = mask.shape[-2] == 1
        return scores if flags and not mask[..., -1].any() else scores + mask


@fault(Kind.REWRITE, "self")
class FastPathLosesBias(SelfAttention):
    """Under no_grad the additive mask is turned into flags."""

    def masked(self, scores, mask):
        if torch.is_grad_enabled():
            return scores + mask
        return scores.masked_fill(mask < -1e3, torch.finfo(scores.dtype).min)


@fault(Kind.FROZEN, "self")
class MaskKeptFromFirstCall(SelfAttention):
    """The mask is captured with the graph, once for each shape."""

    def __init__(self, plain):
        super().__init__(plain)
        self.captured = {}

    def masked(self, scores, mask):
        return scores + self.captured.setdefault(mask.shape, mask)


@fault(Kind.FORMULA, "self", cause=Cause.SCORE_SCALE)
class ScaledByModelWidth(SelfAttention):
    """Scores are divided by the root of the model's width, not the head's."""

    def scores(self, query, key):
        return query @ key.mT * self.all_head_size**-0.5


@fault(Kind.FORMULA, "self", cause=Cause.SCORE_SCALE)
class ScaleRoundedToThreeDigits(SelfAttention):
    """0.354 for 0.35355."""

    def scores(self, query, key):
        return query @ key.mT * round(self.attention_head_size**-0.5, 3)


@fault(Kind.WEIGHTS, "self", cause=Cause.SWAPPED_WEIGHTS)
class QueryAndKeySwapped(SelfAttention):
    """The packed projection is split in the wrong order."""

    def project(self, hidden):
        return self.key(hidden), self.query(hidden), self.value(hidden)


@fault(Kind.WEIGHTS, "output.dense", cause=Cause.TRANSPOSED_WEIGHTS)
class OutputWeightTransposed(Patch):
    """A square (out, in) weight is used as (in, out)."""

    def forward(self, hidden):
        return hidden @ self.weight + self.bias


@fault(Kind.OPTION, "self.query", cause=Cause.DROPPED_BIAS, checks=("forward",))
class QueryBiasDropped(Patch):
    """Left out with the key's bias, which alone is harmless."""

    def forward(self, hidden):
        return F.linear(hidden, self.weight)


@fault(Kind.LAYOUT, "self")
class HeadsMergedWithoutTranspose(SelfAttention):
    """(B, H, L, D) is reshaped straight to (B, L, E)."""

    def merge(self, heads):
        return heads.reshape(len(heads), -1, self.all_head_size)


@fault(Kind.RANGE, "self", cause=Cause.NARROW_INTERMEDIATE, dtypes=("float32",))
class WeightsInFloat16(SelfAttention):
    """The attention weights pass through float16."""

    def weights(self, scores):
        return stored_in(super().weights(scores), torch.float16)


@fault(Kind.BACKWARD, "self.value", cause=Cause.SCALED_GRADIENT)
class WeightGradientOnePercentOff(Patch):
    """One weight's gradient is 1.01 times too large."""

    def forward(self, hidden):
        return F.linear(hidden, with_scaled_gradient(self.weight, 1.01), self.bias)


@fault(Kind.BACKWARD, "output", cause=Cause.DETACHED_GRADIENT)
class ResidualDetached(Patch):
    """A fused add and norm gives the residual no gradient."""

    def forward(self, hidden, residual):
        return self.LayerNorm(self.dropout(self.dense(hidden)) + residual.detach())


@fault(Kind.RANDOMNESS, "self", expected="inconclusive")
class DropoutInEvalMode(SelfAttention):
    """F.dropout is called without `training`."""

    def weights(self, scores):
        return F.dropout(scores.softmax(-1), self.dropout.p)


@fault(Kind.RANDOMNESS, "output.dropout", mode="train")
def another_dropout_rate(dropout):
    """The port's default of 0.15 in the place of 0.1."""
    dropout.p = 0.15
