"""Three sound attention kernels with torch's signature, in steps that an entry can override."""

import math

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.detection.catalogue.pieces import wide


class Dense(nn.Module):
    """The whole score matrix, in float32 or wider."""

    def __init__(self, plain):
        super().__init__()
        self.train(plain.training)

    def forward(
        self,
        query,
        key,
        value,
        attn_mask=None,
        dropout_p=0.0,
        is_causal=False,
        scale=None,
        enable_gqa=False,
    ):
        dtype = query.dtype
        query, key, value = self.load(query, key, value)
        if enable_gqa:
            key, value = (self.share(part, query.shape[-3]) for part in (key, value))
        bias = query.new_zeros(query.shape[-2], key.shape[-2])
        if is_causal:
            bias = bias + self.causal(*bias.shape).to(bias)
        if attn_mask is not None:
            bias = bias + self.additive(attn_mask).to(bias)
        rate = self.rate(dropout_p)
        return self.attend(query, key, value, bias, self.scale(query, scale), rate).to(dtype)

    def load(self, query, key, value):
        return wide(query), wide(key), wide(value)

    def share(self, part, heads):
        return part.repeat_interleave(heads // part.shape[-3], -3)

    def causal(self, queries, keys):
        return torch.full((queries, keys), -math.inf).triu(1)

    def additive(self, mask):
        return mask if mask.is_floating_point() else torch.where(mask, 0.0, -math.inf)

    def scale(self, query, given):
        return query.shape[-1] ** -0.5 if given is None else given

    def rate(self, dropout_p):
        return dropout_p if self.training else 0.0

    def attend(self, query, key, value, bias, scale, rate):
        return self.drop(self.softmax(self.scores(query, key, scale) + bias), rate) @ value

    def scores(self, query, key, scale):
        return query @ key.mT * scale

    def softmax(self, scores):
        empty = scores.isneginf().all(-1, keepdim=True)
        return scores.masked_fill(empty, 0).softmax(-1).masked_fill(empty, 0)

    def drop(self, weights, rate):
        return F.dropout(weights, rate) if rate else weights


class Online(Dense):
    """Key blocks from left to right, with a running maximum and sum."""

    block = 32
    start = -math.inf

    def attend(self, query, key, value, bias, scale, rate):
        top = query.new_full((*query.shape[:-1], 1), self.start)
        total, output = torch.zeros_like(top), 0.0
        for first in self.starts(key.shape[-2]):
            part = slice(first, first + self.block)
            scores = self.scores(query, key[..., part, :], scale) + bias[..., part]
            before, top = top, torch.maximum(top, scores.detach().amax(-1, keepdim=True))
            shift = top.masked_fill(top.isneginf(), 0)
            weights, shrink = self.exp(scores - shift), self.exp(before - shift)
            total = total * shrink + weights.sum(-1, keepdim=True)
            output = self.add(output, shrink, self.drop(weights, rate) @ value[..., part, :])
        return output / total.masked_fill(top.isneginf(), 1)

    def starts(self, keys):
        return range(0, keys, self.block)

    def exp(self, exponent):
        return exponent.exp()

    def add(self, output, shrink, update):
        return output * shrink + update


class _Recomputed(torch.autograd.Function):
    @staticmethod
    def forward(ctx, query, key, value, bias, scale, kernel):
        scores = query @ key.mT * scale + bias
        logsum = scores.logsumexp(-1, keepdim=True)
        logsum = logsum.masked_fill(logsum.isneginf(), 0)
        output = kernel.softmax(scores) @ value
        ctx.save_for_backward(query, key, value, bias, kernel.keep(logsum), output)
        ctx.scale, ctx.kernel = scale, kernel
        return output

    @staticmethod
    def backward(ctx, upstream):
        query, key, value, bias, logsum, output = ctx.saved_tensors
        kernel, upstream = ctx.kernel, ctx.kernel.receive(upstream)
        weights = (query @ key.mT * ctx.scale + bias - logsum).exp()
        scores = weights * (upstream @ value.mT - kernel.delta(output, upstream)) * ctx.scale
        return scores @ key, scores.mT @ query, weights.mT @ upstream, None, None, None


class Recomputing(Dense):
    """Keeps each row's log-sum-exp, and makes the weights again going back. No dropout."""

    def attend(self, query, key, value, bias, scale, rate):
        return _Recomputed.apply(query, key, value, bias, scale, self)

    def keep(self, logsum):
        return logsum

    def receive(self, upstream):
        return upstream

    def delta(self, output, upstream):
        return (output * upstream).sum(-1, keepdim=True)
