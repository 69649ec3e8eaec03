"""Moves a request's inputs and weights a little at random, so that its roundings fall afresh."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import torch
from torch import Tensor, nn

from parity.runners.devices import generator
from parity.runners.example import Example, cast
from parity.runners.request import Request
from parity.runners.runner import Runner


class Dither:
    """One draw: the same for the same name, whichever side it is applied to."""

    def __init__(
        self, step: float, *purpose: object, together: bool = False, wide: bool = False
    ) -> None:
        """Each value is multiplied by 1 + `step` x a normal number, and keeps its dtype unless
        `wide`. With `together`, whole rows and whole tensors move too, and so their sums do."""
        self._step, self._purpose, self._together, self._wide = step, purpose, together, wide

    def tensor(self, name: str, tensor: Tensor) -> Tensor:
        source = generator(0, "dither", name, *self._purpose)
        shapes = [tensor.shape, (*tensor.shape[:-1], 1)[: tensor.ndim], ()]
        noise = torch.zeros(tensor.shape, dtype=torch.float32, device="cpu")
        for shape in shapes if self._together else shapes[:1]:
            noise += torch.randn(shape, generator=source, dtype=torch.float32, device="cpu")
        values = tensor.detach().cpu()
        values = (
            values.double()
            if self._wide
            else cast(values, torch.promote_types(values.dtype, torch.float32))
        )
        moved = values.addcmul(values, noise, value=self._step).where(values.isfinite(), values)
        return moved if self._wide else cast(moved, tensor.dtype).to(tensor.device)

    def inputs(self, example: Example) -> Example:
        def move(name: str, tensor: Tensor) -> Tensor:
            if name not in example.data or not tensor.is_floating_point():
                return tensor
            moved = self.tensor(name, tensor)
            if tensor.numel() > 1:  # Probabilities, for one, must stay within their range.
                moved = moved.clamp(*map(float, tensor.detach().aminmax()))
            # A fault may depend on the layout.
            moved = torch.empty_like(tensor, dtype=moved.dtype, device=moved.device).copy_(moved)
            return moved.requires_grad_(tensor.requires_grad)

        return example.map(move)

    def request(self, request: Request, weights: Mapping[str, Tensor]) -> Request:
        """With its inputs and these weights moved; the request's own replacements come first."""
        moved = {
            name: self.tensor(name, request.weights.get(name, t)) for name, t in weights.items()
        }
        changed = {**request.weights, **moved} if moved else request.weights
        return replace(request, example=self.inputs(request.example), weights=changed)


def has_float_data(example: Example) -> bool:
    return any(t.is_floating_point() for n, t in example.tensors().items() if n in example.data)


def parameters(runner: Runner, names: Collection[str] | None = None) -> dict[str, Tensor]:
    """Those that the runner can be given other values for."""
    return {
        name: tensor
        for name, tensor in runner.weights.items()
        if isinstance(tensor, nn.Parameter) and runner.abilities.new_weights
        if names is None or name in names
    }


def shared_parameters(reference: Runner, candidate: Runner) -> dict[str, Tensor]:
    """The reference's parameters whose new values reach the candidate too."""
    if not candidate.abilities.new_weights:
        return {}
    return parameters(
        reference, None if candidate.abilities.rebuilds else candidate.weight_map.by_source
    )
