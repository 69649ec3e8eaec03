"""Attention kernels against torch's plain one."""

import math

import torch
import torch.nn.functional as F

from benchmarks.detection.catalogue.kernels import Dense, Online, Recomputing
from benchmarks.detection.catalogue.pieces import read_as_dense, stored_in, with_scaled_gradient
from benchmarks.detection.entries import Cause, Family, Kind

FAMILY = Family(name="sdpa", inputs={"batch": 2, "heads": 4, "seq_len": 48, "head_dim": 16})
fault, sound = FAMILY.fault, FAMILY.sound
DROPOUT = {"mode": "train", "inputs": {"dropout": 0.1, "seq_len": 24}}


@sound()
class OnlineSoftmax(Online):
    """Blocks of 32 keys, with a running maximum."""


@sound()
class BaseTwoFromTheRight(Online):
    """Blocks from right to left, with exp2 and log2(e) as a float32 constant."""

    def starts(self, keys):
        return reversed(super().starts(keys))

    def exp(self, exponent):
        return (exponent * 1.4426950216293335).exp2()


@sound()
class RecomputedBackward(Recomputing):
    """FlashAttention's backward pass, from the saved log-sum-exp."""


@sound()
class TorchFused(Dense):
    """Torch's own choice of kernel."""

    def forward(self, *args, **kwargs):
        return F.scaled_dot_product_attention(*args, **kwargs)


@sound()
class EagerInTheJobsDtype(Dense):
    """The textbook formula as transformers has it: only the softmax is widened."""

    def load(self, query, key, value):
        return query, key, value

    def scores(self, query, key, scale):
        return query @ (key * scale).mT


@fault(Kind.OPTION, cause=Cause.SCORE_SCALE)
class ScaleArgumentIgnored(Dense):
    """Always scales by the head's width."""

    def scale(self, query, given):
        return query.shape[-1] ** -0.5


@fault(Kind.LAYOUT)
class GroupedHeadsTiled(Dense):
    """Shared key heads are tiled, where each should be repeated in place."""

    def share(self, part, heads):
        return torch.cat([part] * (heads // part.shape[-3]), -3)


@fault(Kind.SHORTCUT, cause=Cause.CAUSAL_ABSENT)
class OneQueryIsNeverCausal(Dense):
    """A lone query is taken for a decoding step, and sees every key."""

    def causal(self, queries, keys):
        return torch.zeros(1, keys) if queries == 1 else super().causal(queries, keys)


@fault(Kind.MASK)
class FloatMaskReadAsFlags(Dense):
    """A float mask only hides or shows, so a finite bias is lost."""

    def additive(self, mask):
        return super().additive(mask > -1e3 if mask.is_floating_point() else mask)


@fault(Kind.MASK)
class MaskReadAsLengths(Dense):
    """Counts each row's visible keys and takes that many from the left."""

    def additive(self, mask):
        if not mask.is_floating_point():
            mask = torch.arange(mask.shape[-1], device=mask.device) < mask.sum(-1, keepdim=True)
        return super().additive(mask)


@fault(Kind.POSITIONS, cause=Cause.CAUSAL_ANCHOR)
class CausalAnchoredBottomRight(Dense):
    """FlashAttention's anchor, which differs from torch's when keys outnumber queries."""

    def causal(self, queries, keys):
        return torch.full((queries, keys), -math.inf).triu(1 + keys - queries)


@fault(Kind.RANGE, cause=Cause.FINITE_MASK)
class FiniteCausalMask(Dense):
    """The future leaks in once scores differ by more than the mask."""

    def causal(self, queries, keys):
        return torch.full((queries, keys), -1e4).triu(1)


@fault(Kind.EMPTY_ROW)
class EmptyRowGivesNan(Dense):
    """A plain softmax, where torch gives zeros for a query with no key."""

    def softmax(self, scores):
        return scores.softmax(-1)


@fault(Kind.EMPTY_ROW, cause=Cause.FINITE_MASK, inputs={"empty_rows": 1})
class EmptyRowAveragesAll(Dense):
    """Hides with the dtype's minimum, so a query with no key attends to every key."""

    def additive(self, mask):
        return super().additive(mask).float().clamp(min=torch.finfo(torch.float32).min)


@fault(Kind.LAYOUT)
class KeyStridesIgnored(Dense):
    """Reads the keys as if they were contiguous."""

    def load(self, query, key, value):
        return super().load(query, read_as_dense(key), value)


@fault(Kind.LAYOUT)
class LastStrideAssumedOne(Dense):
    """Honours every stride of the values but the last."""

    def load(self, query, key, value):
        return super().load(query, key, value.as_strided(value.shape, (*value.stride()[:-1], 1)))


@fault(Kind.SIZE, threshold=65)
class LastPartialBlockDropped(Online):
    """The number of blocks of 64 is rounded down."""

    block = 64

    def starts(self, keys):
        return range(0, max(1, keys // self.block) * self.block, self.block)


@fault(Kind.SIZE, threshold=257)
class LongKernelSkipsRescaling(Online):
    """Past 256 keys the work is split, and the parts are added without a common maximum."""

    block = 256

    def add(self, output, shrink, update):
        return output + update


@fault(Kind.REWRITE)
class SquareKeysTakenAsTransposed(Dense):
    """Tells transposed keys by their shape, which fails when length equals head width."""

    def scores(self, query, key, scale):
        return query @ (key if key.shape[-2] == query.shape[-1] else key.mT) * scale


@fault(Kind.RANGE)
class NoMaximumSubtracted(Dense):
    """exp overflows once a score passes 88."""

    def softmax(self, scores):
        empty = scores.isneginf().all(-1, keepdim=True)
        return scores.exp() / scores.exp().sum(-1, keepdim=True).masked_fill(empty, 1)


@fault(Kind.RANGE)
class RunningMaximumStartsAtZero(Online):
    """A row whose scores are all very negative underflows."""

    start = 0.0


@fault(Kind.RANGE, cause=Cause.NARROW_INTERMEDIATE, dtypes=("float32", "float16"))
class AccumulatorInBfloat16(Online):
    """The running output is kept in bfloat16, whatever the inputs are."""

    block = 16

    def add(self, output, shrink, update):
        return stored_in(output * shrink + update, torch.bfloat16)


@fault(Kind.FORMULA, cause=Cause.SCORE_SCALE)
class ShortLog2Constant(Online):
    """log2(e) is written as 1.44."""

    def exp(self, exponent):
        return (exponent * 1.44).exp2()


@fault(Kind.OPTION)
class SoftCapLeftOn(Dense):
    """Scores are capped at 50, as the kernel's first model wanted."""

    def scores(self, query, key, scale):
        return 50 * torch.tanh(super().scores(query, key, scale) / 50)


@fault(Kind.BACKWARD)
class BackwardOmitsDelta(Recomputing):
    """The softmax's backward lacks the term for its normalisation."""

    def delta(self, output, upstream):
        return 0.0


@fault(Kind.BACKWARD, cause=Cause.SCALED_GRADIENT)
class KeyGradientUnscaled(Dense):
    """The keys' gradient lacks the scale."""

    def scores(self, query, key, scale):
        return super().scores(query, with_scaled_gradient(key, 1 / scale), scale)


@fault(Kind.BACKWARD, cause=Cause.NARROW_INTERMEDIATE, dtypes=("float32", "float16"))
class LogSumExpSavedInBfloat16(Recomputing):
    """The backward pass recomputes weights from a rounded statistic."""

    def keep(self, logsum):
        return stored_in(logsum, torch.bfloat16)


@fault(Kind.STATE)
class QueriesScaledInPlace(Dense):
    """Saves an allocation under no_grad by scaling the caller's queries."""

    def forward(self, query, key, value, *args, scale=None, **kwargs):
        scale = self.scale(query, scale)
        if not torch.is_grad_enabled():
            query, scale = query.mul_(scale), 1.0
        return super().forward(query, key, value, *args, scale=scale, **kwargs)


@fault(Kind.RANDOMNESS, **DROPOUT)
class DropoutNotRescaled(Dense):
    """What dropout keeps is not divided by 1 - p."""

    def drop(self, weights, rate):
        return (
            weights * (torch.rand(weights.shape, device=weights.device) >= rate)
            if rate
            else weights
        )


class _RedrawnDropout(torch.autograd.Function):
    @staticmethod
    def forward(ctx, weights, rate):
        ctx.rate = rate
        return F.dropout(weights, rate)

    @staticmethod
    def backward(ctx, upstream):
        return F.dropout(upstream, ctx.rate), None


@fault(Kind.RANDOMNESS, **DROPOUT)
class DropoutRedrawnInBackward(Dense):
    """The backward pass draws a new mask."""

    def drop(self, weights, rate):
        return _RedrawnDropout.apply(weights, rate) if rate else weights
