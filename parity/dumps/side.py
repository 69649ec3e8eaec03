"""A dump as a candidate. It cannot be run."""

from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from pathlib import PurePath
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.recipes import PairWith, Recipe
from parity.core.errors import SpecError
from parity.dumps import IMPLEMENTATION
from parity.dumps.reading import read_dump
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.sides.request import Request
from parity.sides.result import Result
from parity.sides.runner import Abilities, Runner
from parity.sides.torch.copying import as_module, is_plain, private_copy
from parity.spec.resolve import check_side
from parity.spec.schema import Spec

# A float32 value is also a float16 one time in 8,000, so this many settle it.
_SAMPLE = 64


@dataclass(kw_only=True, eq=False)
class DumpRunner(Runner):
    tensors: dict[str, Tensor]

    @property
    def abilities(self) -> Abilities:
        return Abilities(
            gradients=False, float64=False, new_inputs=False, new_weights=False, dump=True
        )

    def _run(self, request: Request) -> Result:
        raise self.cannot("be run; it is a dump")


def make_runner(plain: Runner, path: str) -> DumpRunner:
    return DumpRunner(**plain.common_fields(), tensors=read_dump(path, "candidate.dump"))


def written_in(tensors: Iterable[Tensor]) -> torch.dtype:
    """The dtype that most of them were computed in. NumPy stores bfloat16 values as float32."""
    counts: Counter[torch.dtype] = Counter()
    for tensor in tensors:
        if tensor.is_floating_point() and tensor.element_size() > 1:
            values = tensor.flatten()[:: max(1, tensor.numel() // _SAMPLE)].double().nan_to_num()
            dtypes = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
            if len(values.unique()) > 2:  # Not a mask.
                counts[next(d for d in dtypes if torch.equal(values.to(d).double(), values))] += 1
    return max(counts, key=lambda dtype: counts[dtype], default=torch.float64)


class DumpFile(Recipe):
    def __init__(self, path: str) -> None:
        self._name, self._tensors = PurePath(path).name, read_dump(path, "path")

    def pair(self, reference: Callable[..., Any], spec: Spec, pair_with: PairWith) -> Pair:
        check_side(spec, spec.candidates[0], "candidate", "dump")
        if spec.checks and spec.checks != ["forward"]:
            raise SpecError.at("checks", "A dump has only a forward pass. Leave the key out.")
        dtype, weights = written_in(self._tensors.values()), as_module(reference).parameters()
        largest = max(filter(is_plain, weights), key=Tensor.numel, default=None)
        held = None if largest is None else largest.dtype
        narrower = rounding_unit(dtype) > rounding_unit(held or torch.float32)
        if narrower and "dtype" not in spec.model_fields_set:
            spec = spec.model_copy(update={"dtype": dtype_name(dtype)})
            reference = _with_weights_in(as_module(reference), dtype)
            held = dtype
        # A second copy of a large model would take as long as judging the dump.
        pair = pair_with(reference, nn.LayerNorm(1, dtype=held) if held else nn.Identity(), spec)
        own: dict[str, Any] = {"name": self._name, "implementation": IMPLEMENTATION}
        return replace(
            pair,
            candidate=DumpRunner(**pair.candidate.common_fields() | own, tensors=self._tensors),
            plan=replace(pair.plan, checks={"forward": None}, given_in_train_mode=False),
        )


def _with_weights_in(module: nn.Module, dtype: torch.dtype) -> nn.Module:
    """Tables, such as rotary frequencies, stay wide, as they do in serving engines."""
    twin = private_copy(module, lambda _, tensor: tensor)
    for part in twin.modules():
        if own := [weight for weight in part.parameters(recurse=False) if is_plain(weight)]:
            for tensor in (*own, *filter(is_plain, part.buffers(recurse=False))):
                tensor.data = tensor.data.to(dtype)
    return twin
