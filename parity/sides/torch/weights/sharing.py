"""Lets a side use someone else's matrices in the place of copies, if it only reads them."""

from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn

from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.torch.copying import is_plain, private_copy, set_mode
from parity.sides.torch.internals import DispatchMode, written_arguments
from parity.sides.torch.weights.storage import is_matrix


def can_be_shared(tensor: Tensor) -> bool:
    if not (is_plain(tensor) and is_matrix(tensor) and tensor.is_contiguous()):
        return False
    return tensor.nbytes % 8 == tensor.data_ptr() % 8 == 0 and not tensor.is_inference()


def _checksum(tensor: Tensor) -> int:
    return int(tensor.detach().view(-1).view(torch.int64).sum())


@dataclass
class Borrowed:
    """The shared matrices, watched for a write that torch cannot see, as a kernel's is."""

    _taken: dict[str, tuple[Tensor, int]] = field(default_factory=dict)

    def take(self, name: str, tensor: Tensor) -> Tensor:
        self._taken[name] = tensor, _checksum(tensor)
        return tensor.detach()

    def changed(self) -> list[str]:
        return [name for name, (t, before) in self._taken.items() if _checksum(t) != before]


class _Write(BaseException):
    """Not an `Exception`, which the side's own code might catch."""


class _StoppingWrites(DispatchMode):
    def __init__(self, addresses: Collection[int]) -> None:
        super().__init__()
        self._addresses = addresses

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = {**dict(enumerate(args)), **(kwargs or {})}
        for tensor in tree.tensors([given.get(at) for at in written_arguments(func)]).values():
            if is_plain(tensor) and tensor.untyped_storage().data_ptr() in self._addresses:
                raise _Write
        return func(*args, **(kwargs or {}))


def writes_to_matrices(module: nn.Module, example: Example, *, train: bool) -> bool:
    """Whether a call does, as an embedding with `max_norm` would. It is stopped before that."""
    twin = private_copy(module, lambda _, t: t if can_be_shared(t) else t.clone())
    matrices = [tensor for tensor in twin.parameters() if can_be_shared(tensor)]
    if not matrices:
        return False
    inputs, _ = private_inputs(example.to(matrices[0].device))
    try:
        with (
            torch.no_grad(),
            _StoppingWrites({t.untyped_storage().data_ptr() for t in matrices}).active(),
        ):
            set_mode(twin, train)(*inputs.args, **inputs.kwargs)
    except _Write:
        return True
    except Exception:  # The first real pass reports it.
        return False
    return False
