"""The names that an outside package builds on to add a model, an implementation or a probe.

They load on first use, so a plug-in's entry module can import the first four without torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from parity.comparison.model import Model
    from parity.comparison.trial import NotApplicable, Trial
    from parity.core.descriptors import Family, Implementation, Probe
    from parity.core.settings import Settings
    from parity.sides.example import Example
    from parity.sides.torch.context import Context

_HOMES = {
    "Family": "parity.core.descriptors",
    "Implementation": "parity.core.descriptors",
    "Probe": "parity.core.descriptors",
    "Settings": "parity.core.settings",
    "Context": "parity.sides.torch.context",
    "Example": "parity.sides.example",
    "Model": "parity.comparison.model",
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
