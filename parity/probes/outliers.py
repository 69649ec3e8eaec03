"""Probes of what trained models hold: one channel far above the rest, and extreme scores."""

import math
from collections.abc import Iterator
from functools import partial
from itertools import combinations

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.judge.statistics import measure
from parity.probes.behaviour import finding, outputs_of
from parity.probes.values import activation_inputs, with_data
from parity.report.schema import Finding
from parity.sides.spread import is_unchanged

# Sun et al., "Massive Activations in Large Language Models", found from 1,000 to over 10,000.
_OUTLIER = 1024.0
# Below -65,504, so below each floor that float16 can hold; and far above one of -1e9.
_SCORE = 2.0**17
# float32 keeps a score that large to 1%, and a weight of its softmax no better.
_GROSS = 0.25


def outlier_channel(pair: Pair) -> Iterator[Trial]:
    """Only whether results stay finite is asked, and the logic question."""
    names = activation_inputs(pair)
    if pair.dtype != torch.float16 or pair.known_model or pair.reference.weights or len(names) < 2:
        raise NotApplicable("it is for a float16 function that may multiply two of its inputs")

    def with_outlier(name: str, tensor: Tensor) -> Tensor:
        if name not in names or tensor.ndim < 2 or tensor.shape[-1] < 2:
            return tensor
        tensor = tensor.clone()
        tensor[..., 1] += _OUTLIER
        return tensor

    label = f"one channel near {_OUTLIER:,.0f}"
    example = with_data(pair.example, with_outlier)
    if not all(t.isfinite().all() for t in outputs_of(pair.reference, example).values()):
        raise NotApplicable("the reference is not finite")
    yield Trial(
        example=example, label=label, trigger=f"with {label}", precision=False, gradients=False
    )


def low_scores(pair: Pair) -> Iterator[Trial | Finding]:
    """Constant queries and keys give equal scores, which no rounding tells apart. Attention is
    then an average however low they are, unless a running maximum or a mask is a finite number."""
    tensors = pair.example.tensors()
    floats = [
        n for n in pair.example.data if tensors[n].is_floating_point() and tensors[n].ndim > 1
    ]
    if pair.known_model or len(floats) < 2 or not pair.usage.exponentiates:
        raise NotApplicable("no two inputs were seen to make scores")
    for query, key in combinations(floats[:3], 2):
        if (width := tensors[query].shape[-1]) != tensors[key].shape[-1]:
            continue
        size = 2.0 ** math.ceil(math.log2(_SCORE / math.sqrt(width)) / 2)
        level, low = (
            pair.example.with_values(
                {
                    query: torch.full_like(tensors[query], q),
                    key: torch.full_like(tensors[key], -size),
                }
            )
            for q in (0, size)
        )
        expected = [outputs_of(pair.reference, each) for each in (level, low)]
        names = [n for n, t in expected[0].items() if t.is_floating_point() and t.any()]
        same = partial(is_unchanged, pair.reference, pair.example, second=expected[1])
        if not (names := [n for n in names if same({n: expected[0][n]})]):
            continue
        found, label = (
            outputs_of(pair.candidate, low),
            f"all scores at {-(size**2) * width**0.5:,.0f}",
        )
        for name in (n for n in names if n in found and found[n].shape == expected[1][n].shape):
            if pair.dtype == torch.float16 and not found[name].isfinite().all():
                raise NotApplicable("such scores overflow float16")
            measured = measure(expected[1][name].cpu(), found[name].cpu())
            if not measured.between.rms <= _GROSS * measured.size.rms:
                yield Trial(example=low, label=label, trigger=f"with {label}", gradients=False)
                return
        yield finding("low-scores", 0.0, label, "")
        return
    raise NotApplicable("no two inputs were seen to make scores")
