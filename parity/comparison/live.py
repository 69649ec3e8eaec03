"""Both sides as they are at one call of a model that is running in the user's program."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import torch

from parity.comparison.pair import Pair
from parity.comparison.recipes import Optimized, PairWith, Recipe
from parity.sides.torch.copying import as_module
from parity.sides.torch.live import twin_of
from parity.spec.schema import Spec


@dataclass(frozen=True)
class Live(Recipe):
    model: Callable[..., Any] | Optimized
    autocast: torch.dtype | None

    def pair(self, reference: Callable[..., Any], spec: Spec, pair_with: PairWith) -> Pair:
        if isinstance(self.model, Optimized):
            pair = self.model.pair(reference, spec, pair_with)
        else:
            pair = pair_with(reference, twin_of(as_module(self.model)), spec)
        if self.autocast is None or "dtype" in spec.model_fields_set:
            return pair
        # The weights keep their dtype, as in the real run. Limits are those of the narrower one.
        first, second = (
            replace(side, dtype=self.autocast, autocast=self.autocast)
            for side in (pair.reference, pair.candidate)
        )
        return replace(pair, reference=first, candidate=second)
