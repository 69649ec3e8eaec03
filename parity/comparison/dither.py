"""Moves a request's inputs and weights a little at random, so that its roundings fall afresh."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor

from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.runner import Runner
from parity.sides.torch.weights.mapping import is_learnt
from parity.sides.torch.weights.storage import is_matrix

# Past this size, drawing a number for each element costs more than a pass of the model does.
_LARGE = 2**16


class Dither:
    """One draw: the same for the same name, whichever side it is applied to."""

    def __init__(
        self, step: float, *purpose: object, together: bool = False, wide: bool = False
    ) -> None:
        """Each value is multiplied by 1 + `step` x a normal number, and keeps its dtype unless
        `wide`. With `together`, whole rows and whole tensors move too, and so their sums do."""
        self._step, self._purpose, self._together, self._wide = step, purpose, together, wide

    def tensor(self, name: str, tensor: Tensor, *, within_range: bool = False) -> Tensor:
        source = generator(0, "dither", name, *self._purpose)

        def normal(*shape: int) -> Tensor:
            return torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")

        rows = (*tensor.shape[:-1], 1)[: tensor.ndim]
        if tensor.ndim > 1 and tensor.numel() > _LARGE:
            noise = normal(*rows) * 0.5**0.5 + normal(tensor.shape[-1]) * 0.5**0.5
        else:
            noise = normal(*tensor.shape)
        if self._together:
            noise += normal(*rows) + normal()
        values = tensor.detach().cpu()
        wide = torch.float64 if self._wide else torch.promote_types(values.dtype, torch.float32)
        moved: Tensor = noise.to(wide).mul_(self._step).add_(1).mul_(values)
        if within_range and tensor.numel() > 1:
            moved = moved.clamp_(*map(float, values.aminmax()))
        return moved if self._wide else moved.to(tensor)

    def inputs(self, example: Example, kept: Collection[str] = ()) -> Example:
        def move(name: str, tensor: Tensor) -> Tensor:
            if name not in example.data or name in kept or not tensor.is_floating_point():
                return tensor
            # Probabilities must stay within their range, and a fault may depend on the layout.
            moved = self.tensor(name, tensor, within_range=True)
            moved = torch.empty_like(tensor, dtype=moved.dtype, device=moved.device).copy_(moved)
            return moved.requires_grad_(tensor.requires_grad)

        return example.map(move)

    def request(
        self, request: Request, weights: Mapping[str, Tensor], kept: Collection[str] = ()
    ) -> Request:
        """With its inputs and these weights moved, all but `kept`. The request's own replacements
        come first."""
        moved = {
            name: self.tensor(name, request.weights.get(name, t))
            for name, t in weights.items()
            if name not in kept
        }
        changed = {**request.weights, **moved} if moved else request.weights
        return replace(request, example=self.inputs(request.example, kept), weights=changed)


def has_float_data(example: Example) -> bool:
    return any(t.is_floating_point() for n, t in example.tensors().items() if n in example.data)


def parameters(
    runner: Runner, names: Collection[str] | None = None, *, matrices: bool = False
) -> dict[str, Tensor]:
    """Those, running statistics included, that the runner can be given other values for. A
    streamed model's `matrices` stay: its small weights move every activation, and need no room."""
    return {
        name: tensor
        for name, tensor in runner.weights.items()
        if is_learnt(name, tensor) and runner.abilities.new_weights
        if names is None or name in names
        if matrices or not (runner.is_streamed and is_matrix(tensor))
    }


def shared_parameters(reference: Runner, candidate: Runner) -> dict[str, Tensor]:
    """The reference's parameters whose new values reach the candidate too."""
    if not candidate.abilities.new_weights:
        return {}
    return parameters(
        reference, None if candidate.abilities.rebuilds else candidate.weight_map.by_source
    )
