"""One tensor as several ranks hold it: each a part, or each a copy."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor


class Shard(NamedTuple):
    rank: int
    #: In the whole tensor's shape. None where they are known to be the assembled tensor's.
    values: Tensor | None
    #: Which elements are this rank's; None for all.
    held: Tensor | None = None


def _with(whole: Tensor, shard: Shard) -> Tensor:
    if shard.values is None:
        return whole
    return shard.values if shard.held is None else shard.values.where(shard.held, whole)


def _equal(first: Tensor, second: Tensor) -> Tensor:
    return (first == second) | (first.isnan() & second.isnan())


def assembled(shards: Sequence[Shard]) -> tuple[Tensor, list[Shard]] | None:
    """The whole tensor, with each element from its first holder, and the shards without values
    that it makes needless. None if some element is nobody's."""
    whole = shards[-1].values
    assert whole is not None
    covered = torch.zeros_like(whole, dtype=torch.bool)
    for shard in reversed(shards):
        whole = _with(whole, shard)
        covered |= True if shard.held is None else shard.held
    if not covered.all():
        return None
    if all(_equal(_with(whole, shard), whole).all() for shard in shards):
        shards = [shard._replace(values=None) for shard in shards]
    return whole, list(shards)


def furthest(whole: Tensor, shards: Sequence[Shard], target: Tensor) -> Tensor:
    """`whole` with each element from the holder that is furthest from `target`."""

    def distance(values: Tensor) -> Tensor:
        gap = (values.double() - target.to(values.device, torch.float64)).abs()
        return gap.nan_to_num(torch.inf).where(~_equal(values, target.to(values.device)), 0)

    for shard in shards if target.shape == whole.shape else ():
        if shard.values is not None:
            own = _with(whole, shard)
            whole = own.where(distance(own) > distance(whole), whole)
    return whole


def holders(whole: Tensor, shards: Sequence[Shard], index: tuple[int, ...]) -> list[int]:
    """The ranks that have that element of `whole`, with that value."""
    return [
        shard.rank
        for shard in shards
        if (shard.held is None or shard.held[index])
        and (shard.values is None or _equal(shard.values[index], whole[index]))
    ]
