"""What an entry of the field benchmark is."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Sides:
    """The arguments of `parity.compare`."""

    reference: Callable[..., Any]
    candidate: Callable[..., Any]
    #: The arguments, or a function of sizes that makes them.
    args: tuple[Any, ...] | Callable[..., tuple[Any, ...]] = ()
    kwargs: Mapping[str, Any] = field(default_factory=dict)
    #: Further keywords, such as `checks`, `mode` or `contract`.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True, kw_only=True)
class Entry:
    #: `group/what-it-does`.
    name: str
    summary: str
    #: Called after torch has been seeded.
    make: Callable[[], Sides]
    #: False for a sound rewrite, which must pass.
    fault: bool
    #: The reference's innermost module that holds all of the fault; empty for the top module.
    module: str = ""
