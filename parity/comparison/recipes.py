"""Candidates that `compare` has to prepare, because they are not finished modules."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn

from parity.comparison.pair import Pair
from parity.core.descriptors import COMPILED
from parity.core.errors import SideError
from parity.sides.torch.built import BuiltRunner
from parity.sides.torch.compilers import has_compiled_part
from parity.sides.torch.patches import Patches, apply, captured
from parity.spec.schema import Side, Spec

#: From a reference, a candidate and the options, to their pair on the caller's arguments.
PairWith = Callable[[Callable[..., Any], Callable[..., Any], Spec], Pair]


class Recipe(ABC):
    @abstractmethod
    def pair(self, reference: Callable[..., Any], spec: Spec, pair_with: PairWith) -> Pair: ...


@dataclass(kw_only=True, eq=False)
class _OptimizedRunner(BuiltRunner):
    optimize: Callable[[Any], Any]
    #: Kept for later builds: many libraries patch only on their first call, and we undo patches.
    patches: Patches = field(default_factory=dict)

    def _apply(self, source: nn.Module, dtype: torch.dtype | None, device: torch.device) -> Any:
        with captured(source) as patches:
            built = self.optimize(source)
        self.patches |= patches
        apply(self.patches)
        return source if built is None else built


@dataclass(frozen=True)
class Optimized(Recipe):
    """What a function makes of a copy of the reference."""

    optimize: Callable[[Any], Any]

    def pair(self, reference: Callable[..., Any], spec: Spec, pair_with: PairWith) -> Pair:
        side = spec.candidates[0]
        unmapped = spec.model_copy(update={"candidate": Side(contract=side.contract)})
        pair = pair_with(reference, reference, unmapped)
        name = getattr(self.optimize, "__name__", "").strip("<>")
        own: dict[str, Any] = {
            "name": "the candidate" if name in ("", "lambda") else name,
            "implementation": replace(pair.candidate.implementation, build="optimize"),
        }
        candidate = _OptimizedRunner(
            **pair.candidate.common_fields() | own,
            optimize=self.optimize,
            options=None,
            example=pair.example,
            requested_map=side.weights,
        )
        with suppress(SideError):  # The checks get the same error, and report it.
            if has_compiled_part(candidate.instance().module):
                stated = replace(candidate.implementation, costly=True, evidence=COMPILED)
                candidate.implementation = stated
        return replace(pair, candidate=candidate)
