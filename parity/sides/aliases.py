"""Finds outputs that share memory with an input, or with each other."""

from collections.abc import Mapping

import torch
from torch import Tensor


def _address(tensor: Tensor) -> int | None:
    ordinary = type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested
    return tensor.untyped_storage().data_ptr() if ordinary and tensor.numel() else None


def _overlap(first: Tensor, second: Tensor) -> bool:
    """Of two tensors in one storage. The halves of a fused projection interleave, and do not."""
    marks = torch.zeros(first.untyped_storage().nbytes(), dtype=torch.bool, device="cpu")

    def bytes_of(tensor: Tensor) -> Tensor:
        size = tensor.element_size()
        steps = [step * size for step in tensor.stride()]
        return marks.as_strided((*tensor.shape, size), (*steps, 1), tensor.storage_offset() * size)

    bytes_of(first).fill_(True)
    return bool(bytes_of(second).any())


def find_aliases(inputs: Mapping[str, Tensor], outputs: Mapping[str, Tensor]) -> dict[str, str]:
    """By output, the first input or earlier output that a write to it would change."""
    found, earlier = {}, [(name, t, _address(t)) for name, t in inputs.items()]
    for name, output in outputs.items():
        if (address := _address(output)) is None:
            continue
        shared = (n for n, t, at in earlier if at == address and _overlap(t, output))
        if other := next(shared, None):
            found[name] = other
        earlier.append((name, output, address))
    return found
