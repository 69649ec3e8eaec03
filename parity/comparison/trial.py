"""One set of weights and inputs to run both sides on."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torch import Tensor

from parity.runners.example import Example
from parity.runners.request import Caller


class NotApplicable(Exception):
    """A probe does not suit this case. The message says why."""


@dataclass(frozen=True, kw_only=True)
class Trial:
    example: Example
    #: The probe that made it, and what it changed. None for the original weights and inputs.
    probe: str | None = None
    label: str = ""
    #: Replacements for some of the reference's weights, in their dtype.
    weights: Mapping[str, Tensor] = field(default_factory=dict)
    #: False where values are so extreme that only logic and finiteness can be asked.
    precision: bool = True
    #: False where even finiteness cannot be asked.
    finite: bool = True
    #: It has no effect, since noise is measured. Plug-ins and older bundles still set it.
    enlarged: bool = False
    #: False for a forward pass under no_grad alone.
    gradients: bool = True
    #: False to leave out the pass under no_grad.
    no_grad: bool = True
    #: By role, what to run in the place of one call of the module.
    calls: Mapping[str, Caller] = field(default_factory=dict)

    def of(self, probe: str) -> "Trial":
        return replace(self, probe=probe)
