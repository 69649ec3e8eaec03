"""Causes in a kernel that works in blocks, on a size that does not fill the last one."""

import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity.diagnosis.causes.experiments import Experiments, Hypothesis
from parity.diagnosis.causes.operations import OUTPUT, Alteration, Op
from parity.sides.torch.calls import MAIN

_BLOCKS = [2**power for power in range(12, 1, -1)]
_REDUCTIONS = {"sum", "mean", "var", "std", "amax", "amin", "logsumexp"}
_ROW_WISE = {"softmax", "log_softmax"}
_NORMS = {"layer_norm", "rms_norm"}
_PRODUCTS = {"linear", "matmul", "mm", "bmm"}


def _axis(op: Op) -> int | None:
    """The one axis of its first argument that an operation reduces."""
    if not op.args or not isinstance(op.args[0], Tensor) or not op.args[0].is_floating_point():
        return None
    axis: Any = None
    if op.name in _REDUCTIONS | _ROW_WISE:
        axis = op.argument(1, "dim", 0 if op.args[0].ndim == 1 else None)
        axis = axis[0] if isinstance(axis, tuple | list) and len(axis) == 1 else axis
    elif op.name in _NORMS | _PRODUCTS | {"cross_entropy"}:
        axis = -1
    return axis % op.args[0].ndim if type(axis) is int and op.args[0].ndim else None


def _reduces(op: Op) -> bool:
    return _axis(op) is not None


def _paddable(op: Op) -> bool:
    return _reduces(op) and op.name not in _PRODUCTS | {"sum"}


def _padded(block: int, op: Op) -> Any:
    axis, x = _axis(op) or 0, op.args[0]
    size = x.shape[axis]

    def pad(tensor: Tensor, axis: int) -> Tensor:
        return functional.pad(tensor.movedim(axis, -1), (0, -size % block)).movedim(-1, axis)

    op = op.with_argument(0, "input", pad(x, axis))
    if op.name in _NORMS:
        op = op.with_floats(lambda t: pad(t, 0) if t.shape == (size,) else t)
        op = op.with_argument(1, "normalized_shape", [size + -size % block])
    result = op.run()
    return result.narrow(axis, 0, size) if op.name in _ROW_WISE | _NORMS else result


def _totals(size: int) -> dict[int, int]:
    """By padded size, the largest block that gives it; at most eight times the size, or 128."""
    blocks = (b for b in reversed(_BLOCKS) if size % b and b <= max(8 * size, 128))
    return {math.ceil(size / block) * block: block for block in blocks}


def padded(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_paddable):
        size = site.op.args[0].shape[_axis(site.op)]
        for total, block in _totals(size).items():
            text = f"{site.op.name}{site.where} counts the zeros that pad {size} to {total}"
            yield Hypothesis(text, Alteration(_paddable, partial(_padded, block), site.numbers))


#: From a size, how much of it a kernel covers.
Kept = Callable[[int], int]


def _in_whole(block: int, size: int) -> int:
    return size // block * block


def _ways(experiments: Experiments, size: int, unit: str) -> Iterator[tuple[str, Kept]]:
    """In whole blocks, or in one. Of those that cover as much here, the smallest block."""
    ways: dict[int, Kept] = {min(block, size): partial(min, block) for block in _BLOCKS}
    ways |= {_in_whole(block, size): partial(_in_whole, block) for block in _BLOCKS}
    for count, kept in ways.items():
        if 0 < count < size:
            yield f"only the first {count} of {size} {unit}", kept
        # That nothing is covered says little, unless all is at the size that the user gave.
        elif not count and experiments.failure.resized:
            yield f"none of {size} {unit}, as if only whole blocks counted", kept


def _tail(tensor: Tensor, axis: int, kept: Kept) -> Tensor:
    index = torch.arange(tensor.shape[axis], device=tensor.device)
    return (index >= kept(len(index))).view(-1, *[1] * (tensor.ndim - 1 - axis))


def _without_tail(kept: Kept, op: Op) -> Any:
    axis, x = _axis(op) or 0, op.args[0]
    if op.name in _PRODUCTS | {"sum", "mean"} | _ROW_WISE:
        fill = -math.inf if op.name in _ROW_WISE else 0
        return op.with_argument(0, "input", x.masked_fill(_tail(x, axis, kept), fill)).run()
    return op.with_argument(0, "input", x.narrow(axis, 0, kept(x.shape[axis]))).run()


def _cuttable(op: Op) -> bool:
    return _reduces(op) and op.name not in _NORMS | {"cross_entropy"}


def _is_output(op: Op) -> bool:
    return op.name == OUTPUT and op.place == MAIN


def _zeroed(axis: int | None, kept: Kept, op: Op) -> Tensor:
    """With no `axis`, the tensor is taken as rows."""
    output: Tensor = op.args[0]
    rows = output if axis is not None else output.flatten(0, -2)
    return rows.masked_fill(_tail(rows, axis or 0, kept), 0).view(output.shape)


def _uses_weights(op: Op) -> bool:
    return op.computes and any(isinstance(tensor, nn.Parameter) for tensor in op.floats)


def _weights_miss_rows(kept: Kept, op: Op) -> Any:
    """The later rows add nothing to the gradients of weights."""
    result = op.run()
    if not isinstance(result, Tensor) or result.ndim < 2 or op.in_place:
        return result
    fixed = op.with_floats(lambda t: t.detach() if isinstance(t, nn.Parameter) else t).run()
    rows = result.flatten(0, -2)
    return fixed.flatten(0, -2).where(_tail(rows, 0, kept), rows).view(result.shape)


def _of_outputs(
    experiments: Experiments,
) -> Iterator[tuple[str, int, str, Callable[[Kept], Alteration]]]:
    for site in experiments.sites(_is_output):
        shape = site.op.args[0].shape
        axes: dict[int | None, int] = dict(enumerate(shape))
        axes |= {None: math.prod(shape[:-1])} if len(shape) > 2 else {}
        for axis, size in axes.items():

            def make(kept: Kept, axis: int | None = axis) -> Alteration:
                return Alteration(_is_output, partial(_zeroed, axis, kept))

            where = "rows" if axis is None else f"along axis {axis}"
            yield "its output covers", size, where, make
        if experiments.failure.backward and len(shape) > 1:
            yield (
                "the weights' gradients sum",
                math.prod(shape[:-1]),
                "rows",
                lambda kept: Alteration(_uses_weights, partial(_weights_miss_rows, kept)),
            )


def tail(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_cuttable):
        size = site.op.args[0].shape[_axis(site.op)]
        for part, kept in _ways(experiments, size, "elements"):
            text = f"{site.op.name}{site.where} covers {part}"
            yield Hypothesis(
                text, Alteration(_cuttable, partial(_without_tail, kept), site.numbers)
            )
    for start, size, unit, make in _of_outputs(experiments):
        for part, kept in _ways(experiments, size, unit):
            yield Hypothesis(f"{start} {part}", make(kept))
