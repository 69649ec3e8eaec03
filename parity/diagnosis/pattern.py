"""Where in a tensor the error lies, in words."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import torch
from torch import Tensor

from parity.diagnosis.causes.fitting import plainest
from parity.diagnosis.failure import Failure
from parity.diagnosis.location import Location
from parity.judge.masks import mask_fill
from parity.judge.statistics import Distance
from parity.report.diagnosis import FACTOR, OFFSET, ZEROS
from parity.sides.result import Key
from parity.sides.torch.observers.first_nan import finding_nan
from parity.sides.torch.pairing import paired_modules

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


def _in_results(failure: Failure) -> Iterator[tuple[str, Difference]]:
    """The first few tensors that failed."""
    comparison, grad = failure.comparison, failure.grad
    rows = [row for row in failure.failed_rows if row.worst and row.shape]
    for row in sorted(rows, key=lambda row: row.kind == "param_grad")[:2]:
        if (row.kind != "output") != failure.backward:
            continue
        sample = comparison.sample(key := Key(row.kind, row.name), grad)
        sides = (comparison.reference, comparison.candidate)
        one, other = (runs.result(grad, failure.dtype).tensors.get(key) for runs in sides)
        if one is None or other is None or not failure.dtype:
            one, other = sample.reference, sample.candidate
        oracle = comparison.reference.oracle(grad).tensors.get(key)
        axes = sample.axes if sample.axes and len(sample.axes) == one.ndim else ()
        where = f" in the gradient of {row.name}" if failure.backward else ""
        yield where, _difference(failure, oracle, one, other, sample.real, axes)


def _at_module(location: Location) -> Iterator[tuple[str, Difference]]:
    """The boundary where the error first shows, before later layers smear it."""
    failure, layout = location.failure, location.failure.layout
    for wrong in location.wrong[:1]:
        oracle, one, other = location.free.at(wrong.call, wrong.boundary)
        if not (wrong.call.name and oracle and one and other and other.whole):
            return
        if other.shape != oracle.shape or other.non_finite:
            return
        known = layout.axes and len(one.shape) == 3 and layout.position_axis(one.shape) is not None
        axes, real = (*layout.axes, "feature") if known else (), layout.real(one.shape)
        found = _difference(failure, oracle.values, one.values, other.values, real, axes)
        module = location.in_reference[wrong.culprit.name]
        counts = (
            getattr(m, n, None) for m in (module, getattr(module, "config", 0)) for n in _HEADS
        )
        heads = next((count for count in counts if isinstance(count, int)), None)
        boundary = wrong.boundary.replace("_grad", " gradient")
        yield f" in the {boundary} of {wrong.call.name}", replace(found, heads=heads)


def _difference(
    failure: Failure,
    oracle: Tensor | None,
    reference: Tensor,
    candidate: Tensor,
    real: Tensor | None,
    axes: Sequence[str],
) -> Difference:
    candidate = candidate.to(reference.device)
    real = None if real is None else real.to(reference.device).expand(reference.shape)
    noise = _noise(failure, reference, candidate, oracle)
    return Difference(reference, candidate, noise, real, axes, None, _padded_rows(failure))


def _first_nan(failure: Failure) -> str | None:
    """Of the candidate in the job's dtype, where its results are not finite."""
    pair, rows = (
        failure.pair,
        [r for r in failure.failed_rows if r.question == "finite" and r.worst],
    )
    if not rows or (worst := rows[0].worst) is None or math.isfinite(worst.candidate):
        return None
    if not (pair.reference.abilities.modules and pair.candidate.abilities.modules):
        return None
    instance = failure.instance(pair.candidate, None)
    with finding_nan(paired_modules(pair.reference.instance(), instance)[1]) as found:
        failure.run(instance)
    value = "NaN" if math.isnan(worst.candidate) else "infinity"
    overflow = f"an overflow at {found['overflow']}" if "overflow" in found else None
    source = ", after ".join(filter(None, (found.get("nan"), overflow)))
    text = f"the first {value} is at {rows[0].name}{worst.index}"
    return f"{text} and comes from {source}" if source else text


def find_pattern(failure: Failure, location: Location | None) -> str | None:
    def first_of(differences: Iterable[tuple[str, Difference]]) -> tuple[str, str]:
        described = ((describe(difference), where) for where, difference in differences)
        return next(((text, where) for text, where in described if text), ("", ""))

    if nan := _first_nan(failure):
        return nan
    final, inner = (
        first_of(_in_results(failure)),
        first_of(_at_module(location) if location else ()),
    )
    # The module's is reported only if it says what the results no longer show.
    says_more = any(word in inner[0] and word not in final[0] for word in ("head", "constant"))
    return "".join(inner if says_more or not final[0] else final) or None
