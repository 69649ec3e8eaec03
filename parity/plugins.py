"""The names that an outside package builds on to add a model, an implementation or a probe.

They load on first use, so a plug-in's entry module can import the first four without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.comparison.trial import NotApplicable, Trial
    from parity.execution.example import Example
    from parity.models.family import Family, Implementation
    from parity.models.model import Context, Model
    from parity.probes import Probe
    from parity.spec.fields import Settings

_HOMES = {
    "Family": "parity.models.family",
    "Implementation": "parity.models.family",
    "Probe": "parity.probes",
    "Settings": "parity.spec.fields",
    "Context": "parity.models.model",
    "Example": "parity.execution.example",
    "Model": "parity.models.model",
    "NotApplicable": "parity.comparison.trial",
    "Trial": "parity.comparison.trial",
}
__all__ = [
    "Context",
    "Example",
    "Family",
    "Implementation",
    "Model",
    "NotApplicable",
    "Probe",
    "Settings",
    "Trial",
]


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'parity.plugins' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)
