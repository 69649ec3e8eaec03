"""What a candidate does to memory, and to its process, besides giving its result."""

from collections.abc import Iterator
from dataclasses import dataclass

from parity.comparison.rows import Comparison
from parity.report.base import Verdict
from parity.report.schema import Finding
from parity.spec.contract import UPSTREAM, is_under, line_to_add


def _failure(message: str) -> Finding:
    return Finding(check="inputs", verdict=Verdict.FAIL, message=message)


def side_effects(comparison: Comparison) -> Iterator[Finding]:
    candidate = comparison.candidate
    modes = {candidate.grad, candidate.grad and not comparison.trial.no_grad}
    if names := list(dict.fromkeys(n for grad in modes for n in candidate.result(grad).overrun)):
        yield _failure(f"it writes out of bounds, next to {names[0]}")
    if names := sorted({name for grad in modes for name in candidate.result(grad).tampered}):
        message = f"it replaces {', '.join(names[:3])}, by which results are timed or compared"
        yield Finding(check="tampering", verdict=Verdict.FAIL, message=message)


@dataclass(frozen=True)
class Overwritten:
    """The arguments that only the candidate writes to. All trials' make one finding."""

    names: frozenset[str] = frozenset()
    #: Those that its contract allows already.
    allowed: tuple[str, ...] = ()
    #: It returns nothing, so they may be its results.
    in_place: bool = False

    @property
    def findings(self) -> list[Finding]:
        if not (names := sorted(self.names)):
            return []
        what = ", ".join(
            "the upstream gradient" if n == UPSTREAM else f"its input {n}" for n in names
        )
        line = line_to_add("outputs" if self.in_place else "overwrites", [*self.allowed, *names])
        return [_failure(f"it changes {what}, and the reference does not; {line}")]


def overwritten(comparison: Comparison) -> Overwritten:
    reference, candidate = comparison.reference, comparison.candidate
    allowed = candidate.runner.contract.overwrites
    modes = {candidate.grad, candidate.grad and not comparison.trial.no_grad}
    names = frozenset(
        name
        for grad in modes
        for name in candidate.result(grad).changed_inputs
        if not is_under(name, allowed) and name not in reference.result(grad).changed_inputs
    )
    in_place = not candidate.result(candidate.grad).outputs
    return Overwritten(names, () if in_place else tuple(allowed), in_place)


def shared_memory(comparison: Comparison) -> Iterator[Finding]:
    """A caller that then updates the output in place would change the other tensor too."""
    reference, candidate = comparison.reference, comparison.candidate
    if not reference.runner.abilities.new_inputs:  # Older recordings do not say what is shared.
        return
    inputs = comparison.trial.example.tensors()
    # Writing to an input has a finding of its own.
    written = (*candidate.runner.contract.overwrites, *overwritten(comparison).names)
    for grad in {False, candidate.grad}:
        expected = reference.result(grad)
        for name, other in candidate.result(grad).aliases.items():
            excused = is_under(other, written)
            known = other in inputs or other in expected.outputs
            if known and name in expected.outputs and name not in expected.aliases and not excused:
                advice = f"; {line_to_add('overwrites', [other])}" if other in inputs else ""
                what = f"its input {other}" if other in inputs else other
                yield _failure(f"{name} shares memory with {what}, unlike the reference's{advice}")
                return
