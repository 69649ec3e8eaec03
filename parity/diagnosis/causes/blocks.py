"""Causes in a kernel that works in blocks, on a size that does not fill the last one."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity.diagnosis.causes.experiments import Experiments, Hypotheses
from parity.sides.torch.alterations import OUTPUT, Alteration, Op
from parity.sides.torch.calls import MAIN

BLOCKS = [2**power for power in range(12, 1, -1)]
_REDUCTIONS = {"sum", "mean", "var", "std", "amax", "amin", "logsumexp"}
_ROW_WISE = {"softmax", "log_softmax"}
_NORMS = {"layer_norm", "rms_norm"}
_PRODUCTS = {"linear", "matmul", "mm", "bmm"}
#: From a size, how much of it a kernel covers.
Covered = Callable[[int], int]


def _axis(op: Op) -> int | None:
    """The one axis of its first argument that an operation reduces."""
    if not op.args or not isinstance(op.args[0], Tensor) or not op.args[0].is_floating_point():
        return None
    axis: Any = -1 if op.name in _NORMS | _PRODUCTS | {"cross_entropy"} else None
    if op.name in _REDUCTIONS | _ROW_WISE:
        axis = op.argument(1, "dim", 0 if op.args[0].ndim == 1 else None)
        axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
    return axis % op.args[0].ndim if type(axis) is int and op.args[0].ndim else None


def _reductions_except(*names: str) -> Callable[[Op], bool]:
    return lambda op: op.name not in names and _axis(op) is not None


def _padded(block: int, op: Op) -> Any:
    axis = _axis(op) or 0
    size = op.args[0].shape[axis]

    def pad(tensor: Tensor, axis: int) -> Tensor:
        return functional.pad(tensor.movedim(axis, -1), (0, -size % block)).movedim(-1, axis)

    op = op.with_argument(0, "input", pad(op.args[0], axis))
    if op.name in _NORMS:
        op = op.with_floats(lambda t: pad(t, 0) if t.shape == (size,) else t)
        op = op.with_argument(1, "normalized_shape", [size + -size % block])
    return op.run().narrow(axis, 0, size) if op.name in _ROW_WISE | _NORMS else op.run()


def padded(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_reductions_except("sum", *_PRODUCTS)):
        size = site.op.args[0].shape[_axis(site.op)]
        blocks = (b for b in reversed(BLOCKS) if size % b and b <= max(8 * size, 128))
        # Of the blocks that give the same padded size, the largest.
        for total, block in {size + -size % block: block for block in blocks}.items():
            text = f"{site.op.name}{site.where} counts the zeros that pad {size} to {total}"
            yield text, site.alter(_padded, block)


def _coverings(experiments: Experiments, size: int, unit: str) -> Iterator[tuple[str, Covered]]:
    """One block only, or only whole blocks. Of those that cover as much here, the smallest."""
    ways: dict[int, Covered] = {min(block, size): partial(min, block) for block in BLOCKS}
    ways |= {size // b * b: partial(lambda block, n: n // block * block, b) for b in BLOCKS}
    for count, covered in ways.items():
        if 0 < count < size:
            yield f"only the first {count} of {size} {unit}", covered
        # Many faults give zeros. They suggest blocks only if the user's own size passes.
        elif not count and experiments.failure.resized:
            yield f"none of {size} {unit}, as if only whole blocks counted", covered


def _tail(tensor: Tensor, axis: int, covered: Covered) -> Tensor:
    index = torch.arange(tensor.shape[axis], device=tensor.device)
    return (index >= covered(len(index))).view(-1, *[1] * (tensor.ndim - 1 - axis))


def _without_tail(covered: Covered, op: Op) -> Any:
    axis, x = _axis(op) or 0, op.args[0]
    if op.name in _PRODUCTS | {"sum", "mean"} | _ROW_WISE:
        fill = -math.inf if op.name in _ROW_WISE else 0
        return op.run_on(x.masked_fill(_tail(x, axis, covered), fill))
    return op.run_on(x.narrow(axis, 0, covered(x.shape[axis])))


def _zeroed(axis: int | None, covered: Covered, op: Op) -> Any:
    """With no `axis`, the tensor is taken as rows."""
    rows = op.args[0] if axis is not None else op.args[0].flatten(0, -2)
    return rows.masked_fill(_tail(rows, axis or 0, covered), 0).view(op.args[0].shape)


def _uses_weights(op: Op) -> bool:
    return op.computes and any(isinstance(tensor, nn.Parameter) for tensor in op.floats)


def _weights_miss_rows(covered: Covered, op: Op) -> Any:
    """The later rows add nothing to the gradients of weights."""
    result = op.run()
    if not isinstance(result, Tensor) or result.ndim < 2 or op.in_place:
        return result
    fixed = op.with_floats(lambda t: t.detach() if isinstance(t, nn.Parameter) else t).run()
    rows = result.flatten(0, -2)
    return fixed.flatten(0, -2).where(_tail(rows, 0, covered), rows).view(result.shape)


def tail(experiments: Experiments) -> Hypotheses:
    coverings = partial(_coverings, experiments)
    for site in experiments.sites(_reductions_except("cross_entropy", *_NORMS)):
        for part, covered in coverings(site.op.args[0].shape[_axis(site.op)], "elements"):
            yield f"{site.op.name}{site.where} covers {part}", site.alter(_without_tail, covered)
    for site in experiments.sites(lambda op: op.name == OUTPUT and op.place == MAIN):
        shape = site.op.args[0].shape
        rows = math.prod(shape[:-1])
        for axis, size in [*enumerate(shape), *([(None, rows)] if len(shape) > 2 else [])]:
            for part, covered in coverings(size, "rows" if axis is None else f"along axis {axis}"):
                yield f"its output covers {part}", site.alter(_zeroed, axis, covered)
        if experiments.failure.backward and len(shape) > 1:
            for part, covered in coverings(rows, "rows"):
                alteration = Alteration(_uses_weights, partial(_weights_miss_rows, covered))
                yield f"the weights' gradients sum {part}", alteration
