"""Probes that make attention scores, and the activations around them, large.

At initialisation scores are near zero and attention is an average, which hides most faults in it.
How much to scale queries and keys is worked out from the scores that the oracle saw.
"""

import math
import re
from collections.abc import Iterator
from typing import Any

import torch

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.judge.statistics import size_of
from parity.judge.thresholds import MASKED
from parity.probes.values import is_unbounded, scaled, with_milder, with_scaled

# The standard deviation of a row's scores that each probe aims at. Trained models reach the first.
_SHARP = 4.0
# Scores then pass 88, where exp overflows in float32, and stay far below float16's 65504.
_EXTREME = 64.0
# Scores then differ by more than 10000, the largest mask value in use that is too small.
_SATURATED = 32768.0

# What a matrix multiplies the size of its input by: enough for a few activations to pass 6.
_GAIN = 3.0

_PROJECTION = re.compile(
    r"(^|[._])(w?[qk]|query|key|w?qkv?|kv|c_attn|in_proj|query_key_value|to_[qk]|to_qkv)"
    r"(_?(proj|lin|linear|layer))?([._]weight)?$",
    re.IGNORECASE,
)
# A norm on queries and keys undoes any scaling before it.
_NORM = re.compile(r"(^|\.)([qk]|query|key)_?(layer)?_?norm\.weight$", re.IGNORECASE)


def is_projection(name: str) -> bool:
    """Whether a weight's name says that it makes queries or keys."""
    return _PROJECTION.search(name) is not None


def _trial(pair: Pair, target: float, **traits: Any) -> Trial:
    weights = {name: t for name, t in pair.reference.weights.items() if name in pair.changeable}
    names = [name for name in weights if _NORM.search(name)] or [
        name for name, tensor in weights.items() if is_projection(name) and tensor.ndim > 1
    ]
    spread = pair.original.reference.typical_spread
    if spread is None and not names and not pair.example.queries_and_keys:
        raise NotApplicable("no attention was seen in the reference")
    # Where the softmax is written by hand, assume the scores of a usual initialisation.
    factor = 2.0 ** round(math.log2(target / (spread or 0.25)) / 2)
    if factor <= 1:
        raise NotApplicable("the scores are that large already")
    factor = min(factor, 2.0**12)
    if not names and not pair.example.queries_and_keys:
        names = _projections_by_shape(pair)
    tensors = pair.example.tensors()
    inputs = (
        pair.example.queries_and_keys
        or [name for name in pair.example.data if is_unbounded(tensors[name])][:2]
    )

    def make(factor: float) -> Trial:
        return Trial(
            example=pair.example if names else with_scaled(pair.example, inputs, factor),
            weights={name: scaled(weights[name], factor) for name in names},
            label=f"{'query and key weights' if names else ' and '.join(inputs)} times {factor:g}",
            trigger="when attention scores are large",
            **traits,
        )

    return with_milder(make, factor)


def _projections_by_shape(pair: Pair) -> list[str]:
    """For unfamiliar names: the matrices that the scores grow with, found by trying each."""
    matrices = [
        n for n, t in pair.reference.weights.items() if n in pair.changeable and t.ndim == 2
    ]
    before, found = pair.original.reference.typical_spread, []
    for name in matrices[:8] if before else ():
        doubled = {name: pair.reference.weights[name].detach() * 2}
        runs = pair.compare(Trial(example=pair.example, weights=doubled, gradients=False, probe=""))
        first = pair.original.reference.oracle(pair.plan.grad).spreads[0]
        if (runs.reference.oracle(False).spreads or [0])[0] > 1.5 * first:
            found.append(name)
    # The same module in the other layers has the same name but for its numbers.
    shapes = {re.sub(r"\.\d+\.", ".", f".{name}", count=1) for name in found}
    return [
        n
        for n in matrices
        if n in found or (n.count(".") > 2 and re.sub(r"\.\d+\.", ".", f".{n}", count=1) in shapes)
    ]


def sharp(pair: Pair) -> Iterator[Trial]:
    yield _trial(pair, _SHARP)


def extreme(pair: Pair) -> Iterator[Trial]:
    yield _trial(pair, _EXTREME, precision=False)


def saturated(pair: Pair) -> Iterator[Trial]:
    if pair.model is None or not pair.model.case.family.one_architecture:
        if not (pair.reference.abilities.modules and any(map(is_projection, pair.changeable))):
            raise NotApplicable("no weight is known to make queries or keys")
        if any(-_SATURATED * 2**5 < constant <= MASKED for constant in pair.usage.constants):
            raise NotApplicable("the reference's own mask value is too small for such scores")
    exact = pair.rule.is_automatic and (
        pair.original.evidence.logic_dtype or pair.dtype.itemsize > 2
    )
    if not pair.rule.is_automatic or (not exact and pair.dtype == torch.float16):
        raise NotApplicable("such scores overflow float16, and are past any stated tolerance")
    # In bfloat16 alone, the repeatable question tells a wrong key from one that rounding chose.
    yield _trial(pair, _SATURATED, precision=not exact, finite=not exact, gradients=False)


def large_weights(pair: Pair) -> Iterator[Trial]:
    """The other matrices. As initialised they keep activations near 0.1, where every activation
    function is a straight line and no cap is reached."""
    if pair.model and pair.model.case.spec.pretrained:
        raise NotApplicable("trained weights are large already")
    weights = {}
    for name, tensor in pair.reference.weights.items():
        if name in pair.changeable and tensor.ndim > 1 and not is_projection(name):
            gain = size_of(tensor.detach()) * tensor[0].numel() ** 0.5
            if 0 < gain < _GAIN / 2:
                weights[name] = scaled(tensor, 2.0 ** round(math.log2(_GAIN / gain)))
    if not weights:
        raise NotApplicable("no matrix is both small and known on both sides")
    # In float16, which side overflows first inside a deep model is chance.
    finite = pair.dtype != torch.float16
    yield Trial(
        example=pair.example,
        weights=weights,
        label="matrices enlarged",
        trigger="when the weights are as large as trained ones",
        finite=finite,
    )
