"""Where in a tensor the error lies, in words."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise

import torch
from torch import Tensor, nn

from parity.diagnosis.causes.fitting import plainest
from parity.diagnosis.failure import Failure
from parity.diagnosis.location import Location
from parity.judge.masks import mask_fill
from parity.judge.statistics import Distance
from parity.report.diagnosis import FACTOR, OFFSET, ZEROS
from parity.sides.result import Key
from parity.sides.torch.calls import MAIN

# A factor or an offset is the error only if it leaves no more than this of it.
_LEFT = 0.02
# With fewer elements, a factor fits by chance and an axis says little.
_FEWEST = 8
_HEADS = ("num_heads", "num_attention_heads", "n_head", "n_heads", "heads", "nhead")


@dataclass(frozen=True)
class Difference:
    reference: Tensor
    candidate: Tensor
    #: The largest difference that rounding explains.
    noise: float
    real: Tensor | None = None
    axes: Sequence[str] = ()
    #: If the last axis is this many heads side by side.
    heads: int | None = None
    #: For each row of the batch, whether it has padding.
    padded_rows: Tensor | None = None


def describe(difference: Difference) -> str | None:
    reference, candidate = difference.reference, difference.candidate
    if reference.shape != candidate.shape or reference.numel() < _FEWEST:
        return None
    real = reference.isfinite() & (True if difference.real is None else difference.real)
    if not (wrong := real & ~candidate.isfinite()).any():
        error = candidate - reference if reference.is_floating_point() else candidate != reference
        error = error.where(real, 0).double()
        if (wrong := error.abs() > difference.noise).any() and (
            uniform := _uniform(error, reference.where(real, 0).double(), real, difference.noise)
        ):
            return uniform
    if not wrong.any():
        return None
    return ", ".join(_regions(difference, wrong.cpu(), real.cpu())) or None


def _uniform(error: Tensor, reference: Tensor, real: Tensor, noise: float) -> str | None:
    size, signal = float(error.norm()), float(reference.square().sum())
    # The noise is a limit on the largest element, about twenty times the RMS of actual rounding.
    left = max(_LEFT * size, min(noise / 10 * math.sqrt(int(real.sum())), size / 3))
    factor = float((error * reference).sum()) / signal if signal else 0.0
    if factor and (rest := float((error - factor * reference).norm())) <= left:
        within = 4 * rest / math.sqrt(signal * int(real.sum())) + abs(factor) / 500
        factor = plainest(1 + factor, within)
        return f"{FACTOR} {factor:.8g}" if factor else ZEROS
    offset = float(error.sum() / real.sum())
    if float((error - offset * real).norm()) <= left:
        return f"{OFFSET} {offset:.3g}"
    return None


def _regions(difference: Difference, wrong: Tensor, real: Tensor) -> Iterator[str]:
    for axis, length in enumerate(wrong.shape):
        word = difference.axes[axis] if axis < len(difference.axes) else ""
        hit, live = (t.movedim(axis, 0).reshape(length, -1).any(1) for t in (wrong, real))
        # A few wrong elements miss most indices of every axis, which is no pattern.
        if torch.equal(hit, live) or int(wrong.sum()) < 2 * int(hit.sum()):
            continue
        # Later axes are judged within this region: padded rows have fewer positions.
        real = real & hit.view(-1, *[1] * (wrong.ndim - 1 - axis))
        padded = difference.padded_rows
        rows = word == "batch" or (not word and axis == 0)
        if rows and padded is not None and torch.equal(hit, padded):
            yield "only padded rows"
        elif axis == wrong.ndim - 1 and (head := _one_head(hit, difference.heads)) is not None:
            yield f"only head {head}"
        elif text := _indices(hit, live, word, axis):
            yield text


def _one_head(hit: Tensor, heads: int | None) -> int | None:
    if not heads or heads < 2 or len(hit) % heads:
        return None
    found = hit.view(heads, -1).any(1).nonzero().flatten().tolist()
    return found[0] if len(found) == 1 and hit.sum() > 1 else None


def _indices(hit: Tensor, live: Tensor, word: str, axis: int) -> str | None:
    noun = {"batch": "row", "vocabulary": "token", "": "index"}.get(word, word)
    nouns = "indices" if noun == "index" else f"{noun}s"
    of = "" if word else f" of axis {axis}"
    found, possible = (t.nonzero().flatten().tolist() for t in (hit, live))
    first, last = found[0], found[-1]
    if first == possible[-1]:
        return f"only the last {noun}{of}" + (f" ({first})" if word != "batch" else "")
    if first == last:
        return f"only {noun} {first}{of}"
    if len(found) == sum(first <= index <= last for index in possible):
        if last == possible[-1]:
            return f"from {noun} {first}{of} on"
        return f"only {nouns} {first} to {last}{of}"
    steps = {second - one for one, second in pairwise(found)}
    if len(steps) == 1 and len(found) > 3:
        return f"only one {noun}{of} in {steps.pop()}, from {first}"
    return f"only {nouns} {', '.join(map(str, found))}{of}" if len(found) <= 3 else None


def _padded_rows(failure: Failure) -> Tensor | None:
    example = failure.trial.example
    rows = None
    for name, real in example.real.items():
        axes = example.axes.get(name, ("batch",))
        if "batch" in axes and real.ndim >= max(2, len(axes)):
            found = ~real.movedim(axes.index("batch"), 0).flatten(1).all(1).cpu()
            rows = found if rows is None or len(found) > len(rows) else rows | found
    return rows


def _noise(failure: Failure, reference: Tensor, candidate: Tensor, oracle: Tensor | None) -> float:
    if not reference.is_floating_point():
        return 0.0

    def peak(tensor: Tensor) -> float:
        if not tensor.numel():
            return 0.0
        return float(tensor.nan_to_num(0, 0, 0).masked_fill(mask_fill(tensor), 0).abs().max())

    if failure.kind == "logic":
        # Float64's own noise, unless a constant rounded to float32 puts that higher everywhere.
        error = (candidate - reference).abs().nan_to_num(0, 0, 0)
        exact = error <= 1e-12 * peak(reference)
        floor = 1e-12 if exact.sum() * 100 > exact.numel() else 1e-6
        return min(floor * peak(reference), peak(error) / 100)
    own = 0.0 if oracle is None else peak(reference - oracle.to(reference.device))
    return failure.precision_limit(Distance(0, peak(reference)), Distance(0, own)).largest


def _final(failure: Failure) -> Iterator[tuple[str, Difference]]:
    """The first few tensors that failed."""
    comparison, grad = failure.comparison, failure.grad
    rows = [row for row in failure.failed_rows if row.worst and row.shape]
    for row in sorted(rows, key=lambda row: row.kind == "param_grad")[:2]:
        if (row.kind != "output") != failure.backward:
            continue
        key, sample = Key(row.kind, row.name), comparison.sample(Key(row.kind, row.name), grad)
        oracle = comparison.reference.oracle(grad).tensors.get(key)
        reference, candidate = sample.reference, sample.candidate
        if failure.dtype:
            sides = (comparison.reference, comparison.candidate)
            one, other = (runs.result(grad, failure.dtype).tensors.get(key) for runs in sides)
            if one is not None and other is not None:
                reference, candidate = one, other.to(one.device)
        axes = sample.axes if sample.axes and len(sample.axes) == reference.ndim else ()
        real = None if sample.real is None else sample.real.to(reference.device)
        noise = _noise(failure, reference, candidate, oracle)
        label = f"the gradient of {row.name}" if failure.backward else ""
        yield (
            label,
            Difference(reference, candidate, noise, real, axes, None, _padded_rows(failure)),
        )


def _heads(module: nn.Module) -> int | None:
    holders = (module, getattr(module, "config", None))
    counts = (getattr(holder, name, None) for holder in holders for name in _HEADS)
    return next((count for count in counts if isinstance(count, int)), None)


def _first(failure: Failure, location: Location) -> Iterator[tuple[str, Difference]]:
    """The boundary where the error first shows, before later layers smear it."""
    errors = location.errors
    for wrong in location.wrong_calls[:1]:
        oracle, reference, candidate = errors.observed.at(wrong.call, wrong.boundary, MAIN)
        if not (wrong.call.name and oracle and reference and candidate and candidate.whole):
            return
        if candidate.shape != oracle.shape or candidate.non_finite:
            return
        first, second = reference.values, candidate.values.to(reference.values.device)
        layout, real = failure.layout, failure.layout.real(oracle.shape)
        known = layout.position_axis(oracle.shape) is not None and layout.axes
        boundary = wrong.boundary.replace("_grad", " gradient")
        yield (
            f"the {boundary} of {wrong.call.name}",
            Difference(
                first,
                second,
                _noise(failure, first, second, oracle.values),
                None if real is None else real.to(first.device).expand(first.shape),
                (*layout.axes, "feature") if known and first.ndim == 3 else (),
                _heads(errors.in_reference[wrong.culprit.name]),
                _padded_rows(failure),
            ),
        )


def find_pattern(failure: Failure, location: Location | None) -> str | None:
    def first_of(differences: Iterator[tuple[str, Difference]]) -> tuple[str, str]:
        described = ((label, describe(difference)) for label, difference in differences)
        return next(((label, text) for label, text in described if text), ("", ""))

    final = first_of(_final(failure))
    inner = first_of(_first(failure, location)) if location else ("", "")
    # The inner one is worth its words only if it says what the outputs no longer show.
    telling = any(word in inner[1] and word not in final[1] for word in ("head", "constant"))
    label, text = inner if telling or not final[1] else final
    return (f"{text} in {label}" if label else text) or None
