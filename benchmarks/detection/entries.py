"""What an entry of the catalogue is, and how one is declared."""

import inspect
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum
from fnmatch import fnmatchcase
from typing import Any

from torch import nn

DTYPES = ("float32", "float16", "bfloat16")


class Kind(StrEnum):
    OPTION = "an option dropped"
    SHORTCUT = "a mask skipped by a shortcut"
    MASK = "a mask misread"
    EMPTY_ROW = "a row with no keys"
    POSITIONS = "positions and cache state"
    LAYOUT = "memory layout"
    SIZE = "a kernel chosen by size"
    REWRITE = "a wrong compiler rewrite"
    BACKWARD = "backward only"
    LOSS = "loss normalisation"
    RANDOMNESS = "randomness and mode"
    RANGE = "range and precision"
    FORMULA = "a nearly equal formula"
    FROZEN = "frozen at export"
    WEIGHTS = "weights converted wrongly"
    STATE = "buffers and state between calls"


class Cause(StrEnum):
    """The causes that a diagnosis can name."""

    EPSILON = "epsilon"
    GELU = "gelu"
    SCORE_SCALE = "score-scale"
    PADDING_IGNORED = "padding-ignored"
    CAUSAL_ABSENT = "causal-absent"
    CAUSAL_SHIFTED = "causal-shifted"
    CAUSAL_ANCHOR = "causal-anchor"
    FINITE_MASK = "finite-mask"
    SWAPPED_WEIGHTS = "swapped-weights"
    TRANSPOSED_WEIGHTS = "transposed-weights"
    DROPPED_BIAS = "dropped-bias"
    DETACHED_GRADIENT = "detached-gradient"
    SCALED_GRADIENT = "scaled-gradient"
    NARROW_INTERMEDIATE = "narrow-intermediate"


@dataclass(frozen=True, kw_only=True)
class Entry:
    """One candidate, with the case that it is judged on."""

    name: str
    family: "Family"
    summary: str
    #: From a module of the reference to its replacement, or None if it was changed in place.
    make: Callable[[Any], Any]
    #: Which modules `make` is applied to: a dotted name, in which * stands for one part.
    at: str = ""
    #: None for a sound rewrite.
    kind: Kind | None = None
    cause: Cause | None = None
    #: The shortest length that fails, for a fault that starts at one.
    threshold: int | None = None
    #: `inconclusive` for dropout that is on by mistake, which is no numerical fault.
    expected: str = "pass"
    #: Where it is what it claims to be: rounding to bfloat16 is no fault in bfloat16.
    dtypes: tuple[str, ...] = DTYPES
    #: Changes of the family's own case, and further keys of the spec.
    config: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    checks: tuple[str, ...] | None = None
    mode: str = "eval"

    @property
    def module(self) -> str | None:
        """The reference's module that holds the fault, if one below the root holds all of it."""
        return self.at if self.kind and self.at and "*" not in self.at else None

    def places(self, reference: nn.Module) -> list[str]:
        """The modules that `make` is applied to."""
        return [
            name
            for name, _ in reference.named_modules()
            if fnmatchcase(name, self.at) and name.count(".") == self.at.count(".")
        ]

    def build(self, reference: nn.Module, names: Sequence[str] | None = None) -> nn.Module:
        """The candidate, from a copy of the reference that it may change."""
        if not self.at:
            made = self.make(reference)
            return reference if made is None else made
        if not (names := names or self.places(reference)):
            raise LookupError(f"{self.name}: the reference has no module {self.at}")
        for name in names:
            if (made := self.make(reference.get_submodule(name))) is not None:
                reference.set_submodule(name, made.train(reference.training))
        return reference


@dataclass(kw_only=True, eq=False)
class Family:
    """A model with its usual case. `fault` and `sound` declare its entries."""

    name: str
    config: Mapping[str, Any] = field(default_factory=dict)
    inputs: Mapping[str, Any] = field(default_factory=dict)
    #: For a module that parity knows nothing of: (config, inputs) to (module, arguments).
    unknown: Callable[..., tuple[nn.Module, tuple[Any, ...]]] | None = None
    #: Left out of `--tuning`.
    held_out: bool = False
    entries: list[Entry] = field(default_factory=list, repr=False)

    def fault(self, kind: Kind, at: str = "", **facts: Any) -> Callable[[Any], Any]:
        return self._declare(at=at, kind=kind, **{"expected": "fail", **facts})

    def sound(self, at: str = "", **facts: Any) -> Callable[[Any], Any]:
        return self._declare(at=at, **facts)

    def _declare(self, **facts: Any) -> Callable[[Any], Any]:
        def add(make: Any) -> Any:
            words = re.sub(r"(?<=.)(?=[A-Z])|_", "-", make.__name__).lower()
            summary = " ".join(inspect.cleandoc(make.__doc__).split())
            self.entries.append(
                Entry(name=f"{self.name}/{words}", family=self, summary=summary, make=make, **facts)
            )
            return make

        return add


class Patch(nn.Module):
    """Takes a module's place, with its weights, children and attributes."""

    def __init__(self, plain: nn.Module) -> None:
        vars(self).update(vars(plain))
