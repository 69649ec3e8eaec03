"""Whether a side's result has changed. On a GPU two calls of a sound kernel differ, since it adds
in another order each time, so a change counts only if it is larger than that."""

from collections.abc import Mapping
from contextlib import suppress

import torch
from torch import Tensor

from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.thresholds import SPREAD_CALLS, SPREAD_MULTIPLE, TWO_CALLS_SHARE, TWO_CALLS_UNITS
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner


def _relative_change(first: Tensor, second: Tensor) -> Tensor:
    """By element, as a share of the largest. An integer or an infinity changes wholly or not."""
    second = second.to(first.device)
    same = (first == second) | (first.isnan() & second.isnan())
    if not first.is_floating_point() or not first.numel():
        return torch.where(same, 0.0, torch.inf)
    wide = torch.promote_types(first.dtype, torch.float32)
    change = (first.to(wide) - second.to(wide)).abs() / first.nan_to_num(0, 0, 0).abs().max()
    return change.nan_to_num(torch.inf, torch.inf).masked_fill(same, 0)


def _own_spread(side: Runner, example: Example) -> float:
    if side.spread is None:
        side.spread = 0.0
        with suppress(SideError):
            first, *others = (
                side.run(Request(example=example)).outputs for _ in range(SPREAD_CALLS)
            )
            changes = (
                float(_relative_change(t, other[name]).max())
                for other in others
                for name, t in first.items()
                if t.is_floating_point()
                and t.numel()
                and name in other
                and other[name].shape == t.shape
            )
            side.spread = max(changes, default=0.0)
    return side.spread


def changed_elements(side: Runner, example: Example, first: Tensor, second: Tensor) -> Tensor:
    """For two results of `side` of one shape. Its spread is measured on `example`, if need be."""
    change = _relative_change(first, second)
    if not first.is_floating_point():
        return change > 0
    unit = rounding_unit(max(side.dtype, first.dtype, key=rounding_unit))
    most = max(TWO_CALLS_UNITS * unit, TWO_CALLS_SHARE)
    if not ((change > 0) & (change <= most)).any() or not (spread := _own_spread(side, example)):
        return change > 0
    # Another order moves some element by a whole step of its dtype, whichever the calls showed.
    return change > min(SPREAD_MULTIPLE * max(spread, unit), most)


def is_unchanged(
    side: Runner, example: Example, first: Mapping[str, Tensor], second: Mapping[str, Tensor]
) -> bool:
    """Whether `second` has each of the tensors in `first`, as it was."""
    return all(
        name in second
        and second[name].shape == tensor.shape
        and not changed_elements(side, example, tensor, second[name]).any()
        for name, tensor in first.items()
    )
