"""One set of weights and inputs to run both sides on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from torch import Tensor

from parity.core.errors import SideError
from parity.sides.example import Example
from parity.sides.request import Caller

# The fields of a trial in a bundle, so these names must not change. Any others there are ignored.
_RECORDED = (
    *("probe", "label", "trigger", "weights", "precision", "finite", "values"),
    *("tied", "first_of_ties", "guarded", "gradients", "no_grad"),
)


class NotApplicable(Exception):
    """A probe does not suit this case. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    example: Example
    #: The probe that made it, and what it changed. None for the original weights and inputs.
    probe: str | None = None
    label: str = ""
    #: When a fault that only this trial shows occurs, such as "when a row is all zeros".
    trigger: str = ""
    #: Replacements for some of the reference's weights, in their dtype.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    #: False where values are so extreme that only logic and finiteness can be asked.
    precision: bool = True
    #: False where even finiteness cannot be asked.
    finite: bool = True
    #: False where implementations may soundly differ in anything but being finite.
    values: bool = True
    #: What it looks for is plain in the whole model's results, so modules are not judged alone.
    gross: bool = False
    #: It holds exact ties, which sound implementations may break differently.
    tied: bool = False
    #: The reference's operators promise the first of tied values, as `argmax` does.
    first_of_ties: bool = False
    #: The candidate's inputs and new tensors are surrounded by NaN.
    guarded: bool = False
    #: Makes the trial to run instead, if this one overflows the reference.
    milder: "Callable[[], Trial] | None" = None
    #: False for a forward pass under no_grad alone.
    gradients: bool = True
    #: False to leave out the pass under no_grad.
    no_grad: bool = True
    #: By role, what to run in the place of one call of the module.
    calls: Mapping[str, Caller] = field(default_factory=dict)

    def to_record(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _RECORDED}

    @classmethod
    def from_record(cls, example: Example, record: Mapping[str, Any]) -> "Trial":
        return cls(example=example, **{name: record[name] for name in _RECORDED if name in record})

    def of(self, probe: str) -> "Trial":
        return replace(self, probe=probe)


@dataclass(frozen=True)
class Reached:
    """Each side of each of the reference's branches, and whether some input took it."""

    sides: Mapping[str, bool]


@dataclass(frozen=True)
class Refused:
    """Inputs that a probe tried on the candidate itself, and that it raised on."""

    label: str
    error: SideError


@dataclass(frozen=True, kw_only=True)
class Change:
    """A change to a trial. Several can share one trial, and are separated only if that fails."""

    label: str
    trigger: str
    #: It may raise `NotApplicable`.
    edit: Callable[[Trial], Trial]
    #: What it changes. Two changes that have one of these in common never share a trial, and one
    #: with none shares with no other.
    aspects: frozenset[str] = frozenset()
    #: From a test of whether a change fails, to a more exact trigger.
    refine: "Callable[[Callable[[Change], bool]], str | None] | None" = None

    def apply(self, trial: Trial) -> Trial:
        return replace(
            self.edit(trial),
            label=", ".join(filter(None, (trial.label, self.label))),
            trigger=" and ".join(filter(None, (trial.trigger, self.trigger))).replace(
                " and when ", " and "
            ),
        )
