"""Keeps what an input's values plainly promise, which a sound kernel may rely on."""

import torch
from torch import Tensor

# Rows of at least this many values, and this near to 1, are not so by chance; bfloat16 rounds
# a sum or a norm by under 1%.
_LEAST_WIDTH, _NEAR = 4, 0.01


def _is_one(values: Tensor) -> bool:
    return bool(((values - 1).abs() < _NEAR).all())


def with_structure_of(original: Tensor, changed: Tensor) -> Tensor:
    """`changed`, with rows that are probabilities, of unit length or sorted if the original's
    are, and triangular or symmetric if it is."""
    if not original.is_floating_point() or not original.ndim or original.shape[-1] < _LEAST_WIDTH:
        return changed
    before, rows = original.detach().float(), changed.detach().float()
    square = before.ndim > 1 and all(t.shape[-1] == t.shape[-2] for t in (before, rows))
    if bool(before.min() >= 0) and _is_one(before.sum(-1)):
        rows = rows.where(rows.sum(-1, keepdim=True) > 0, 1.0)
        return (rows / rows.sum(-1, keepdim=True)).to(changed.dtype)
    if _is_one(before.norm(dim=-1)):
        return torch.nn.functional.normalize(rows, dim=-1).to(changed.dtype)
    if before.numel() > 2 * _LEAST_WIDTH and bool((before.diff() >= 0).all()):
        return changed.sort().values
    if square and torch.equal(before, before.tril()):
        return changed.tril()
    if square and torch.equal(before, before.triu()):
        return changed.triu()
    if square and torch.equal(before, before.mT):
        return changed.tril() + changed.tril(-1).mT
    return changed
