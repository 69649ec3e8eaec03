"""Is the faster implementation still the same model? If not, where and why?

The names in `__all__` are the library's whole public surface. They load on first use, so that
reading a spec or a report never imports torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from parity.core.version import VERSION

if TYPE_CHECKING:
    from parity.core.errors import SpecError
    from parity.library import assert_parity, compare, from_dump, from_jax, run
    from parity.report.schema import Report, Verdict
    from parity.spec.schema import Spec
    from parity.watching import watch

__version__ = VERSION
__all__ = [
    "Report",
    "Spec",
    "SpecError",
    "Verdict",
    "assert_parity",
    "compare",
    "from_dump",
    "from_jax",
    "run",
    "watch",
]

_HOMES = {
    "Report": "parity.report.schema",
    "Spec": "parity.spec.schema",
    "SpecError": "parity.core.errors",
    "Verdict": "parity.report.schema",
    "assert_parity": "parity.library",
    "compare": "parity.library",
    "from_dump": "parity.library",
    "from_jax": "parity.library",
    "run": "parity.library",
    "watch": "parity.watching",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'parity' has no attribute {name!r}")
    return getattr(import_module(_HOMES[name]), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
