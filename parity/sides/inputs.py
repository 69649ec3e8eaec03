"""What goes into one pass: a private copy of the arguments, and the upstream gradients."""

import copy
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakTensorKeyDictionary

from parity.core.errors import SpecError
from parity.judge.statistics import identical
from parity.sides.devices import generator
from parity.sides.example import Example, real_part
from parity.sides.torch.internals import without_modes
from parity.spec.contract import is_under


def private_inputs(example: Example, *, grad: bool = False) -> tuple[Example, dict[str, Tensor]]:
    """Copies of the arguments that a side may change, and the leaves that get their gradients."""
    leaves: dict[str, Tensor] = {}

    def copy_tensor(name: str, tensor: Tensor) -> Tensor:
        wanted = tensor.requires_grad or name in example.data
        tensor = same_layout(tensor) if tensor.is_inference() else tensor.detach()
        if grad and wanted and (tensor.is_floating_point() or tensor.is_complex()):
            tensor = leaves[name] = tensor.requires_grad_()
        if name in example.stored_as:
            return same_layout(tensor).view(getattr(torch, example.stored_as[name]))
        return same_layout(tensor)

    def copy_object(name: str, leaf: Any) -> Any:
        if isinstance(leaf, torch.Generator):
            return leaf.clone_state()
        # A cache object that one run has filled would change the next.
        if not hasattr(leaf, "__dict__") or isinstance(leaf, Tensor) or callable(leaf):
            return leaf
        try:
            return copy.deepcopy(leaf)
        except Exception:
            return copy.copy(leaf)

    with torch.enable_grad():
        copied = example.map(copy_tensor)
    return copied.map_leaves(copy_object), leaves


class _CopyingOnce(TorchFunctionMode):
    """Copies a tensor anew only if it has changed since its last copy."""

    copies: Any = WeakTensorKeyDictionary()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not Tensor.__deepcopy__:
            return func(*args, **(kwargs or {}))
        tensor = args[0]
        if tensor not in self.copies or not identical(tensor, self.copies[tensor]):
            self.copies[tensor] = tensor.detach().clone()
        return self.copies[tensor]


def snapshot(example: Example) -> Example:
    """A module's arguments in the middle of a pass, with a cache as it is now. Snapshots share
    its unchanged tensors, or each layer would hold a copy of all the others'."""
    with _CopyingOnce():
        return private_inputs(example)[0]


def same_layout(tensor: Tensor) -> Tensor:
    """A copy with the same strides, which `clone` keeps only for a dense tensor."""
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_contiguous():
        return tensor.clone()
    core = tensor[tuple(slice(None) if step else slice(1) for step in tensor.stride())]
    return core.new_empty_strided(core.shape, core.stride()).copy_(core).expand(tensor.shape)


@without_modes()  # In a float64 run, the draw and its rounding must not be widened.
def upstream_gradient(
    name: str, output: Tensor, example: Example, seed: int, dtype: torch.dtype
) -> Tensor:
    """The same values for every side and dtype: drawn by name, contiguous, rounded to the job's
    `dtype`, and zero at padding."""
    if is_under(name, example.omitted):
        return torch.zeros(output.shape, dtype=output.dtype, device=output.device)
    if name in example.upstream:
        drawn = example.upstream[name]
        if drawn.shape != output.shape:
            raise SpecError.at(
                "upstream",
                f"{name} has shape {list(output.shape)}, but its gradient {list(drawn.shape)}.",
            )
    else:
        source = generator(seed, "upstream", name)
        drawn = torch.randn(output.shape, generator=source, dtype=torch.float32, device="cpu")
        # A lone number near 0 would silence the output, and one near 1 hide its being ignored.
        drawn = drawn.abs() + 1.5 if drawn.numel() == 1 else drawn
    drawn = drawn.to(dtype).to(output.dtype).to(output.device, copy=True)
    real = real_part(example, name, output)
    drawn = drawn if real is None else drawn.where(real, 0)
    if example.upstream_layout == "expanded" and drawn.ndim and real is None:
        return drawn[:1].expand(drawn.shape)
    return with_gaps(transposed(drawn)) if example.upstream_layout == "strided" else drawn


def transposed(tensor: Tensor) -> Tensor:
    """The same values, with the first and last axes swapped in memory."""
    return tensor.transpose(0, -1).contiguous().transpose(0, -1)


def with_gaps(tensor: Tensor) -> Tensor:
    """The same values, at every other element of a storage that holds another number between."""
    storage = tensor.new_full((2 * tensor.numel(),), 7)
    steps = [2 * step for step in torch.empty_like(tensor, device="meta").stride()]
    return storage.as_strided(tensor.shape, steps).copy_(tensor)
