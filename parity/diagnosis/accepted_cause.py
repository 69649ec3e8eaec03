"""Applies the confirmed cause of an accepted difference to the reference.

The two sides are then the same model again, and are judged and searched as strictly as any others.
"""

import math
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import partial, wraps
from typing import Any

from torch import Tensor, nn

from parity.checks.accepted import failing_trial
from parity.comparison.difference import Place, places
from parity.comparison.pair import Pair
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.core.registry import CAUSES
from parity.diagnosis.causes.experiments import Experiments
from parity.diagnosis.causes.search import closing_hypotheses
from parity.diagnosis.failure import Clock, Failure
from parity.report.accepted import WHOLE_MODEL, Accepted, ConfirmedCause, Difference
from parity.sides.torch.alterations import Alteration, Op, run_altered
from parity.sides.torch.calls import ROOT, Invocation
from parity.sides.torch.runner import ChangedRunner, TorchRunner, Wanted
from parity.sides.torch.weights.mapping import WeightMap


@dataclass(kw_only=True, eq=False)
class _AlteredRunner(ChangedRunner):
    """The reference, with an alteration built into the modules of these `names`."""

    names: Collection[str]
    alteration: Alteration
    in_steps: bool
    _subclasses: dict[type, type] = field(default_factory=dict)

    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]:
        model, weight_map = self.inner._make(wanted)
        for name, module in model.named_modules():
            if (name or WHOLE_MODEL) in self.names:
                # A class survives every way of copying a module, and keeps its signature.
                module.__class__ = self._subclass(type(module))
        return model, weight_map

    def _subclass(self, kind: type[nn.Module]) -> type:
        alteration, in_steps = self.alteration, self.in_steps

        @wraps(kind.forward)
        def forward(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
            call = Invocation(ROOT, module, args, kwargs, partial(kind.forward, module))
            return run_altered(call, alteration, [""], in_steps)

        if kind not in self._subclasses:
            own = {"forward": forward, "__module__": kind.__module__}
            self._subclasses[kind] = type(kind.__name__, (kind,), own)
        return self._subclasses[kind]


def _rounding_once(apply: Callable[[Op], Any], op: Op) -> Any:
    """Compute in float32. Steps in 16 bits would add to the reference's error, and so to limits."""
    dtypes = {tensor.dtype for tensor in op.floats}
    if len(dtypes) != 1 or (dtype := dtypes.pop()).itemsize > 2:
        return apply(op)
    result = apply(op.with_floats(Tensor.float))
    return result.to(dtype) if isinstance(result, Tensor) and result.is_floating_point() else result


def _altered(pair: Pair, names: Collection[str], alteration: Alteration, in_steps: bool) -> Pair:
    side = pair.reference
    assert isinstance(side, TorchRunner)
    reference = _AlteredRunner(
        **side.common_fields(),
        switches=side.switches,
        inner=side,
        names=names,
        alteration=replace(alteration, apply=partial(_rounding_once, alteration.apply)),
        in_steps=in_steps,
    )
    return replace(pair, reference=reference, reuse=ReferenceReuse(), unrounded=None)


def _experiments(place: Place, cause: ConfirmedCause, clock: Clock) -> Experiments:
    failure = Failure(
        pair=place.pair,
        comparison=place.comparison,
        kind="no float64" if place.comparison.evidence.logic_refusal else "logic",
        stage="backward" if cause.backward else "forward",
        clock=clock,
    )
    return Experiments(failure, failure.oracle, in_steps=cause.in_steps, known_value=cause.value)


def confirm_cause(
    pair: Pair, trial: Trial, names: Sequence[str], kind: str, clock: Clock
) -> tuple[str, ConfirmedCause, list[str]] | None:
    """The cause of this `kind` under which the first of these modules passes: its text, what is
    needed to find it again, and all the modules that it makes pass."""
    if kind not in CAUSES or CAUSES[kind].rounding or not pair.reference.abilities.modules:
        return None
    for place in places(pair, trial, names[:1]):
        if not place.fails():
            continue
        backward = all(row.ratio <= 1 for row in place.comparison.rows if row.kind == "output")
        for in_steps in (False, True):
            cause = ConfirmedCause(kind=kind, backward=backward, in_steps=in_steps)
            experiments = _experiments(place, cause, clock)
            for hypothesis, _ in closing_hypotheses(CAUSES[kind], experiments):
                altered = _altered(pair, names, hypothesis.alteration, in_steps)
                if names[0] in (passing := _passing(altered, trial, names)):
                    value = experiments.fitted[-1] if experiments.fitted else None
                    return hypothesis.text, cause.model_copy(update={"value": value}), passing
        break
    return None


def _passing(pair: Pair, trial: Trial, names: Sequence[str]) -> list[str]:
    with suppress(NotApplicable, SideError):
        found = [(place.name, place.fails()) for place in places(pair, trial, names)]
        return [name for name in names if (name, False) in found and (name, True) not in found]
    return []


def with_accepted_causes(
    pair: Pair, differences: Sequence[Difference]
) -> tuple[Pair, list[Accepted]]:
    """In their order, since each was found with the earlier ones applied to the reference."""
    results = []
    for difference in differences:
        status = "not_run"
        with suppress(NotApplicable, SideError):
            pair, status = _with_cause(pair, difference)
        results.append(Accepted(difference=difference, status=status))
    return pair, results


def _with_cause(pair: Pair, difference: Difference) -> tuple[Pair, str]:
    cause = difference.confirmed
    if not cause or cause.kind not in CAUSES or not pair.reference.abilities.modules:
        return pair, "not_run"
    trial, alteration, names, failing = failing_trial(pair, difference), None, set(), False
    for place in places(pair, trial or pair.original.trial, difference.modules):
        experiments, fails = _experiments(place, cause, Clock(math.inf)), place.fails()
        if alteration is None:
            found = closing_hypotheses(
                CAUSES[cause.kind], experiments.changed(wanted=difference.cause)
            )
            alteration = next((hypothesis.alteration for hypothesis, _ in found), None)
        # Leave out a module that has since been fixed. Only the trial that failed can tell.
        if alteration and (
            fails or trial is None or experiments.left(alteration) < experiments.gap
        ):
            names.add(place.name)
        failing |= fails
    if alteration is None or not names:
        return pair, "not_run" if failing else "not_needed"
    altered = _altered(pair, names, alteration, cause.in_steps)
    passing = _passing(altered, trial or altered.original.trial, list(names))
    return altered, "accepted" if names == set(passing) else "grown"
