"""Measures how far the candidate is from the reference, at a module or as a whole."""

import math
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from parity.comparison.dither import has_float_data, parameters
from parity.comparison.errors import (
    ErrorForm,
    dithered_request,
    float_keys,
    run_candidate,
    run_oracle,
)
from parity.comparison.module_pairs import module_pairs, parts_of
from parity.comparison.pair import Pair
from parity.comparison.reruns import compared_part
from parity.comparison.rows import Comparison
from parity.comparison.scope import ask_further_questions
from parity.comparison.trial import Trial
from parity.core.errors import Crash, SideError
from parity.judge.repeatable import error_sketch, repeatable_size
from parity.judge.rule import LOGIC_LIMIT, Rule, is_zero_gradient, typical_size
from parity.judge.sample import ErrorAndLimit, closest
from parity.judge.statistics import Distance, identical, measure, ratio
from parity.report import wording
from parity.report.accepted import WHOLE_MODEL, Size, Sizes, larger
from parity.report.schema import Gap
from parity.sides.result import Key
from parity.sides.torch.substitution import substitute_for, substituted

# Runs on moved inputs from which the part of a 16-bit error that repeats is estimated.
_DRAWS = 3


@dataclass(frozen=True)
class Place:
    """Both sides on one trial, at one call of a module or as a whole."""

    name: str
    pair: Pair
    comparison: Comparison

    def fails(self) -> bool:
        """As it would if nothing were accepted."""
        if self.comparison.trial.precision and self.comparison.trial.values:
            ask_further_questions(self.pair, self.comparison)
        return self.comparison.failed


def places(pair: Pair, trial: Trial, names: Collection[str]) -> Iterator[Place]:
    """`names` are of modules that are not inside one another, or only `WHOLE_MODEL`."""
    whole = pair.original if trial.probe is None else pair.compare(trial)
    if WHOLE_MODEL in names:
        yield Place(WHOLE_MODEL, pair, whole)
    elif pair.reference.abilities.modules and pair.candidate.abilities.parts:
        for module in module_pairs(pair, whole, logic=True, only=names):
            if isinstance(module, Gap):
                continue
            alone = module.pair.original
            if trial.probe is not None:
                own = {key: getattr(alone.trial, key) for key in ("example", "calls", "no_grad")}
                alone = module.pair.compare(replace(trial, weights={}, **own))
            yield Place(module.call.name, module.pair, alone)


def one_of_each_kind(pair: Pair, names: Sequence[str]) -> Sequence[str]:
    """As with its blocks, a large model is probed on one of the modules with the same code."""
    if WHOLE_MODEL in names or not pair.reference.is_large:
        return names
    return parts_of(pair, {}).one_of_each_kind(names)


def with_reference_modules(pair: Pair, names: Collection[str]) -> Pair | None:
    """The pair in which the candidate has the reference's modules in the place of these. None if
    they do not work there: they may be called with another kind of mask, say."""
    try:
        reference = pair.reference.instance()
        modules = {name: substitute_for(reference, name) for name in names}
        side = pair.candidate
        side = side.derive(substituted, parts_of(pair, {}), modules, plain=side.plain)
        plan = replace(pair.plan, substituted=True)
        changed = replace(pair, candidate=side, plan=plan, unrounded=None)
        found = list(places(changed, changed.original.trial, names))
        same = {place.name for place in found} == set(names)
        return changed if same and not any(place.comparison.failed for place in found) else None
    except Crash:
        raise
    except Exception:
        return None


@dataclass(frozen=True)
class TensorError:
    """One tensor's error, and what rounding alone may make it, as shares of the tensor's size."""

    key: Key
    grad: bool
    error: Distance
    rounding: Distance
    systematic: float | None = None
    systematic_rounding: float = 0.0

    def against(self, accepted: Sizes) -> ErrorAndLimit:
        size = accepted.get(self.key.kind, Size())
        limit = Rule.accepted_limit(Distance(size.rms, size.max), self.rounding)
        questions = [
            ErrorAndLimit("accepted", self.error.rms, limit.rms, wording.ACCEPTED_RMS),
            ErrorAndLimit("accepted", self.error.largest, limit.largest, wording.ACCEPTED_MAX),
        ]
        return closest([*questions, *filter(None, [self.systematic_against(accepted)])])

    def systematic_against(self, accepted: Sizes) -> ErrorAndLimit | None:
        if self.systematic is None:
            return None
        size = accepted.get(self.key.kind, Size())
        known = size.rms if size.systematic is None else size.systematic
        limit = Rule.accepted_limit(Distance(known), Distance(self.systematic_rounding)).rms
        return ErrorAndLimit("accepted", self.systematic, limit, wording.ACCEPTED_SYSTEMATIC)


def sizes_of(errors: Sequence[TensorError]) -> Sizes:
    """The largest of each kind, to two digits. What is not finite cannot be accepted."""

    def rounded(value: float) -> float:
        return float(f"{value:.2g}")

    sizes: Sizes = {}
    for each in errors:
        if each.error.finite and math.isfinite(systematic := each.systematic or 0):
            size = Size(
                rms=rounded(each.error.rms),
                max=rounded(each.error.largest),
                systematic=None if each.systematic is None else rounded(systematic),
            )
            sizes = larger(sizes, {each.key.kind: size})
    return sizes


def errors_at(place: Place) -> list[TensorError]:
    """Of the tensors that are not equal to the bit. One that is missing has an infinite error."""
    comparison = place.comparison
    modes = [True, False] if comparison.has_no_grad_path else [comparison.candidate.grad]
    found = [error for grad in modes for error in _errors(comparison, grad)]
    if found and comparison.trial.probe is None and place.pair.dtype.itemsize <= 2:
        with suppress(SideError):
            return _with_repeatable_part(place, found)
    return found


def _errors(comparison: Comparison, grad: bool) -> Iterator[TensorError]:
    expected, found = comparison.reference.result(grad), comparison.candidate.result(grad)
    trial, dtype, evidence = (
        comparison.trial,
        comparison.reference.runner.dtype,
        comparison.evidence,
    )
    wide = None
    # In float32, rounding is too small to hide anything, and this run would add nothing.
    if dtype.itemsize <= 2 and evidence.logic_dtype and not evidence.runs_other_code:
        wide = comparison.candidate.attempt(grad, evidence.logic_dtype)
    for key, reference in expected.tensors.items():
        candidate = found.tensors.get(key)
        if reference is None or (key.is_gradient and not comparison.candidate.backward):
            continue
        if candidate is None or candidate.shape != reference.shape:
            yield TensorError(key, grad, Distance(math.inf, math.inf), Distance())
            continue
        candidate = candidate.to(reference.device)
        oracle = comparison.reference.oracle(grad).tensors.get(key)
        if oracle is None or (identical(reference, candidate) and wide is None):
            continue
        keep = compared_part(trial.example, key, reference, oracle)
        measured = measure(oracle, candidate, reference, keep=keep, locate=False)
        size, (error, own) = measured.size, measured.gaps
        if key.is_gradient and is_zero_gradient(size.rms, evidence.scales.largest, oracle.dtype):
            size = typical_size(evidence.scales.nearby(*key))
        limit = Rule.precision_limit(size, own, dtype)
        judged = trial.precision or (trial.finite and not error.finite)
        exact = wide.tensors.get(key) if wide else None
        yield TensorError(
            key,
            grad,
            _share(error, size) if judged else Distance(),
            _share(Distance(limit.rms, limit.largest), size),
            None
            if exact is None or exact.shape != oracle.shape
            else _share(measure(oracle, exact.to(oracle), keep=keep).between, size).rms,
            LOGIC_LIMIT,
        )


def _share(error: Distance, size: Distance) -> Distance:
    return Distance(ratio(error.rms, size.rms), ratio(error.largest, size.largest))


def _with_repeatable_part(place: Place, errors: list[TensorError]) -> list[TensorError]:
    """For a kernel that takes only 16 bits, whose difference may be far below its rounding."""
    comparison, pair = place.comparison, place.pair
    if comparison.evidence.why_logic_is_open is None or not pair.reference.abilities.new_inputs:
        return errors
    grad, draws = comparison.candidate.grad, []
    weights = {} if has_float_data(pair.example) else parameters(pair.reference, pair.changeable)
    for draw in range(1, _DRAWS + 1):
        request = dithered_request(comparison, grad, draw, weights)
        draws.append((run_candidate(comparison, request), run_oracle(comparison, request)))
    reference, oracle = comparison.reference.result(grad), comparison.reference.oracle(grad)
    keys = float_keys(reference, oracle, *(result for both in draws for result in both))

    def with_part(each: TensorError) -> TensorError:
        key = each.key
        if (
            each.grad != grad
            or key not in keys
            or not (form := ErrorForm(comparison, key, grad)).size
        ):
            return replace(each, systematic=None)
        sketches = [
            error_sketch(
                form.error(found[key], exact[key]), form.count, by_row=key.kind != "param_grad"
            )
            for found, exact in [(reference, oracle), *draws]
        ]
        usual = float(sketches[0].norm())
        if usual > form.size / 4:  # It is zero in exact arithmetic, or mostly rounding.
            return replace(each, systematic=None)
        limit = Rule.repeatable_limit(form.size, form.count, usual, 0, pair.dtype)
        found = repeatable_size(sketches[1:])
        return replace(each, systematic=found / form.size, systematic_rounding=limit / form.size)

    return [with_part(each) for each in errors]
