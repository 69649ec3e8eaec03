"""Whether a passing case could have failed, and how small a fault it would show."""

import math

from torch import Tensor

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.judge.fixed import deciding_elements
from parity.judge.sample import Sample
from parity.judge.statistics import size_of
from parity.judge.thresholds import FLOAT64_NOISE, ZERO_GRADIENT
from parity.report.base import Verdict
from parity.sides.example import real_part
from parity.sides.result import Key

# Faults are planted in steps of the square root of two, from a factor of 2 down to 1 + 2**-32.
_STEPS = 64


def measure_sensitivity(pair: Pair, outcome: Outcome) -> None:
    original = pair.original
    if any(row.verdict != Verdict.PASS for row in original.rows):
        return
    reason = _why_it_cannot_fail(pair, outcome)
    if reason is None and (samples := _float_samples(original)):
        first = _Planter(original, samples[0])
        if first.zeros_fail or any(_Planter(original, sample).zeros_fail for sample in samples[1:]):
            outcome.sensitivity = first.smallest_caught()
        else:
            auto = pair.rule.is_automatic
            cause = "the reference's own error is so large" if auto else "the tolerance is so wide"
            reason = f"{cause} that a candidate returning zeros would pass"
    if reason:
        outcome.find("coverage", Verdict.INCONCLUSIVE, reason)


def _float_samples(original: Comparison) -> list[Sample]:
    """The floating-point outputs, largest first; if only gradients were compared, those."""
    # Outputs are taken under no_grad, so that any rerun that the judge asks for is a cheap one.
    rows = [row for row in original.rows if row.kind == "output" and row.worst] or original.rows
    samples = [original.sample(Key(row.kind, row.name), row.kind != "output") for row in rows]
    floats = [s for s in samples if s.reference.is_floating_point() and _is_nonzero(s.reference)]
    return sorted(floats, key=lambda sample: -sample.reference.numel())


def _is_nonzero(tensor: Tensor) -> bool:
    return tensor.numel() > 0 and any(map(float, tensor.aminmax()))


def _why_it_cannot_fail(pair: Pair, outcome: Outcome) -> str | None:
    original, grad = pair.original, pair.original.candidate.grad
    if not any(row.worst for row in original.rows):
        return "nothing was compared, since the reference gives no tensor with a real element"
    auto = pair.rule.is_automatic
    results = original.reference.oracle(grad) if auto else original.reference.result(grad)
    outputs = results.outputs
    if all(_is_constant(t, real_part(pair.example, name, t)) for name, t in outputs.items()):
        zero = not any(tensor.any() for tensor in outputs.values())
        return (
            f"the reference's outputs are {'all zero' if zero else 'constant'}, so a wrong "
            "candidate could pass too; use inputs and weights that give varied outputs"
        )
    gradients = results.gradients.values()
    if gradients and original.candidate.backward:
        noise = ZERO_GRADIENT * min(1.0, max(size_of(t.float()) for t in outputs.values()))
        if all(size_of(gradient) <= noise for gradient in gradients):
            return "every gradient of the reference is zero, so a wrong backward would pass too"
    elif original.candidate.backward:
        if pair.plan.checks_named:
            return "backward was asked for, and the reference has no gradient to compare"
        outcome.notes.append(
            "The reference has no gradient to compare, so only outputs were checked."
        )
    return None


def _is_constant(tensor: Tensor, real: Tensor | None) -> bool:
    values = tensor if real is None else tensor[real]
    if values.numel() <= 1:
        return not values.any()
    if not values.is_floating_point():
        return bool((values == values.flatten()[0]).all())
    low, high = map(float, values.aminmax())
    return math.isfinite(high - low) and high - low <= FLOAT64_NOISE * abs(high)


class _Planter:
    """Multiplies the candidate's result by a factor, and asks the real judge."""

    def __init__(self, original: Comparison, sample: Sample) -> None:
        closeness = original.rule.closeness(sample)
        self._comparison = original
        self._sample = deciding_elements(sample, closeness) if closeness else sample
        self.zeros_fail, self._ratio = self._plant(0.0)

    def _plant(self, factor: float) -> tuple[bool, float]:
        row = self._comparison.judge(self._sample, self._sample.kind != "output", factor)
        return (row.verdict == Verdict.FAIL, row.ratio) if row else (False, 0.0)

    def smallest_caught(self) -> float | None:
        caught, missed = -1, _STEPS + 1
        # Error grows with the fault, so zeros, a fault of size 1, say about where the limit lies.
        step = min(int(2 * math.log2(self._ratio)), _STEPS) if 1 < self._ratio < math.inf else 0
        stride = 1
        while missed - caught > 1:
            step = step if caught < step < missed else (caught + missed) // 2
            if self._plant(1 + 2 ** (-step / 2))[0]:
                caught, step = step, step + stride
            else:
                missed, step = step, step - stride
            stride *= 2
        return 2 ** (-caught / 2) if caught >= 0 else None
