"""The choices of indices by their scores that a pass makes, as a router's top-k does."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.core.errors import SideError
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.arithmetic.choices import RANKING
from parity.sides.torch.operators import Operation, run_intercepted, tensors_in

# Among the names that a tensor was computed from, this stands for any result stored in 16 bits.
_ROUNDED = frozenset({"rounded to 16 bits"})


class Ranking(NamedTuple):
    scores: Tensor
    axis: int
    #: With that axis, even where the operator drops it.
    indices: Tensor


def rankings(runner: Runner, request: Request) -> list[Ranking]:
    found = []

    def see(operation: Operation) -> Any:
        result, name = operation.run(), operation.name
        if name in RANKING or (name in ("max", "min") and isinstance(result, tuple)):
            scores, axis = operation.args[0].detach().clone(), operation.named["dim"]
            scores, axis = (scores.flatten(), 0) if axis is None else (scores, axis)
            indices = (result[1] if isinstance(result, tuple) else result).clone()
            indices = indices.unsqueeze(axis) if indices.ndim < scores.ndim else indices
            found.append(Ranking(scores, axis, indices))
        return result

    run_intercepted(runner, request, see)
    return found


def deciding_in_float32(runner: Runner, request: Request) -> frozenset[str]:
    """The inputs and weights that its choices rest on; none if any rests on a 16-bit rounding.
    Many routers choose in float32 on purpose, so that no such rounding excuses another choice."""
    sources: Any = WeakTensorKeyDictionary()
    deciding: set[str] = set()

    def start(weights: Mapping[str, Tensor], inputs: Mapping[str, Tensor]) -> None:
        sources.update({t: frozenset({name}) for name, t in {**weights, **inputs}.items()})

    def see(operation: Operation) -> Any:
        result, given = operation.run(), tensors_in(operation.values)
        names = frozenset[str]().union(*(sources.get(tensor, ()) for tensor in given))
        if operation.name in RANKING and given[0].is_floating_point():
            deciding.update(_ROUNDED if given[0].itemsize <= 2 else names)
        for tensor in tensors_in([result]):
            stored = (
                tensor.is_floating_point() and tensor.itemsize <= 2 and not operation.func.is_view
            )
            sources[tensor] = _ROUNDED if stored or names >= _ROUNDED else names
        return result

    with suppress(SideError):
        run_intercepted(runner, replace(request, backward=False), see, start)
        return frozenset(() if deciding >= _ROUNDED else deciding)
    return frozenset()
