"""A few numbers that tell one error from another of the same size.

They are weighted sums of the error, by channel. They hold only for the inputs on which they were
taken, so some are taken on fixed inputs and weights, which no seed or batch size changes.
"""

import base64
import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

import numpy
import torch
from torch import Tensor

from parity.comparison.dither import has_float_data, parameters
from parity.comparison.errors import (
    ErrorForm,
    dithered_request,
    float_keys,
    run_candidate,
    run_oracle,
)
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.sample import ErrorAndLimit
from parity.judge.thresholds import FINGERPRINT_SIGMAS, SAME_INPUTS
from parity.report import wording
from parity.sides.devices import generator
from parity.sides.request import Request
from parity.sides.result import Key

# Accepted files store these sums, so a change to how they are taken needs a new format.
_GROUPS, _OF_INPUTS = 16, 4
#: The sizes of the fixed inputs: ordinary; where an epsilon matters; where a clamp does.
SCALES = (1.0, 1 / 64, 8.0)


def _random(shape: Sequence[int], *purpose: object) -> Tensor:
    source = generator(0, "fingerprint", *purpose)
    return torch.randn(tuple(shape), generator=source, dtype=torch.float32, device="cpu")


def _by_group(values: Tensor) -> Tensor:
    by_channel = values.reshape(-1, values.shape[-1] if values.ndim else 1).sum(0)
    groups = torch.arange(len(by_channel)) % _GROUPS
    return by_channel.new_zeros(_GROUPS).index_add(0, groups, by_channel)


class Fingerprint:
    def __init__(self, comparison: Comparison) -> None:
        self._comparison, self._grad = comparison, (grad := comparison.candidate.grad)
        reference, candidate = comparison.reference, comparison.candidate.result(grad)
        oracle = reference.oracle(grad)
        self.keys = float_keys(reference.result(grad), oracle, candidate)
        self._forms = {key: ErrorForm(comparison, key, grad) for key in self.keys}
        self._errors = {key: self._error(key, candidate[key], oracle[key]) for key in self.keys}
        self._exact = {key: self._error(key, 2 * oracle[key], oracle[key]) for key in self.keys}

    def _error(self, key: Key, values: Tensor, oracle: Tensor) -> Tensor:
        """As a share of the tensor's size. A gradient that is nearly zero would be all noise."""
        floor = self._comparison.evidence.scales.largest / 100 if key.is_gradient else 0.0
        error = self._forms[key].error(values, oracle).view(oracle.shape)
        return error.cpu().double() / (self._forms[key].size + floor or 1)

    def _sums(self, errors: Mapping[Key, Tensor], power: int = 1) -> Tensor:
        """Of outputs, and of gradients. The weights follow the result, so that a wrong factor adds
        up where rounding cancels; their random part shows any other error."""
        sums = torch.zeros(2, _GROUPS, dtype=torch.float64)
        for key, error in errors.items():
            weights = (self._exact[key] + _random(error.shape, key.kind)) / error.numel()
            sums[int(key.is_gradient)] += _by_group((weights * error) ** power)
        return sums.flatten()

    @cached_property
    def _numbers(self) -> Tensor:
        """First those that say which inputs it was taken on, then those of the error."""
        inputs = torch.zeros(_OF_INPUTS, dtype=torch.float64)
        for key, exact in self._exact.items():
            for at in range(_OF_INPUTS):
                total = (exact * _random(exact.shape, key.kind, at)).sum()
                inputs[at] += total / math.sqrt(exact.numel() * len(self._exact))
        return torch.cat([inputs, self._sums(self._errors)])

    def text(self) -> str | None:
        """None if the error is not finite."""
        numbers = self._numbers.float()
        usable = self.keys and numbers.isfinite().all()
        return (
            base64.b64encode(numbers.numpy().astype("<f4").tobytes()).decode() if usable else None
        )

    def against(self, recorded: Sequence[str]) -> ErrorAndLimit | None:
        """How far it is from the nearest of these. None if they are all of other inputs."""
        decoded = (numpy.frombuffer(base64.b64decode(text), "<f4") for text in recorded)
        changes = [(self._numbers - torch.tensor(each)).abs() for each in decoded]
        changes = [c[_OF_INPUTS:] for c in changes if c[:_OF_INPUTS].max() < SAME_INPUTS]
        if not changes:
            return None
        unit = rounding_unit(self._comparison.reference.runner.dtype)
        least = {
            key: unit * (1 + e.abs() + self._exact[key].abs()) for key, e in self._errors.items()
        }
        variance = self._sums(least, 2) + 1e-300

        def nearest() -> float:
            return min(
                float((each / variance.sqrt()).nan_to_num(math.inf).max()) for each in changes
            )

        if nearest() > FINGERPRINT_SIGMAS:
            variance += self._sums(self._rounding(), 2)
        return ErrorAndLimit(
            "accepted",
            nearest(),
            FINGERPRINT_SIGMAS,
            wording.ACCEPTED_FINGERPRINT,
            wording.ANOTHER_ERROR,
        )

    def _rounding(self) -> dict[Key, Tensor]:
        """How much each element's error changes when the inputs round afresh."""
        comparison, runner = self._comparison, self._comparison.reference.runner
        weights = {} if has_float_data(comparison.trial.example) else parameters(runner)
        if not comparison.candidate.runner.abilities.rebuilds:
            paired = comparison.candidate.runner.weight_map.by_source
            weights = {name: weight for name, weight in weights.items() if name in paired}
        with suppress(SideError):
            request = dithered_request(comparison, self._grad, 1, weights)
            found, oracle = run_candidate(comparison, request), run_oracle(comparison, request)
            changes = {
                key: (self._error(key, found[key], oracle[key]) - self._errors[key]).square()
                for key in self._errors.keys() & float_keys(oracle, found)
            }
            finite = {key: each.nan_to_num(0, 0, 0) for key, each in changes.items()}
            return {key: (each + each.mean()).sqrt() for key, each in finite.items()}
        return {}


def on_fixed_inputs(
    pair: Pair, shapes: Mapping[str, Sequence[int]], scales: Sequence[float]
) -> Iterator[Comparison]:
    """`shapes` are those that the inputs had when the fingerprint was first taken."""
    given, runner = pair.original.trial, pair.reference
    tensors = given.example.tensors()
    data = [name for name in given.example.data if tensors[name].is_floating_point()]
    # Any other argument, such as a mask, may have to fit the sizes that are given now.
    free = len(data) == len(tensors) and shapes.keys() == tensors.keys()

    def weight(name: str, like: Tensor) -> Tensor:
        drawn = _random(like.shape, name)
        return (drawn / like[0].numel() ** 0.5 if like.ndim > 1 else (drawn / 4).exp()).to(like)

    with suppress(NotApplicable, SideError):
        movable = {} if runner.is_streamed else parameters(runner, pair.changeable)
        weights = {name: weight(name, like) for name, like in movable.items()}
        for scale in scales:
            values = {
                name: _random(shapes[name] if free else tensors[name].shape, at) * scale
                for at, name in enumerate(data)
            }
            example = given.example.with_values({n: t.to(tensors[n]) for n, t in values.items()})
            outputs = runner.run(Request(example=example, weights=weights)).outputs
            upstream = {name: _random(t.shape, name) for name, t in outputs.items()}
            example = replace(example, upstream=upstream, real={})
            label = f"fixed inputs of size {scale:g}"
            trial = Trial(example=example, weights=weights, calls=given.calls, label=label)
            comparison = pair.compare(trial.of("accepted"), anew=True)
            comparison.candidate.result(comparison.candidate.grad)
            yield comparison
