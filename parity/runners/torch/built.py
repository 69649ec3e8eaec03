"""The runner for a side that a function builds from a copy of the plain module."""

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Refusal, SpecError
from parity.core.registry import load
from parity.runners.devices import generator
from parity.runners.example import Example, cast
from parity.runners.request import Weights
from parity.runners.runner import Abilities
from parity.runners.torch.context import Context
from parity.runners.torch.copying import Template, as_module, distinct, is_plain, private_copy
from parity.runners.torch.patches import Patches, captured
from parity.runners.torch.runner import TorchRunner, copy_to, set_mode
from parity.runners.torch.weights.inference import is_constant
from parity.runners.torch.weights.links import Link, Piece, push
from parity.runners.torch.weights.mapping import (
    WeightMap,
    establish,
    identity_map,
    requested_links,
    weights_of,
)
from parity.spec.schema import WeightSource


@dataclass(kw_only=True, eq=False)
class BuiltRunner(TorchRunner):
    options: Any
    example: Example
    #: The spec's `weights`, which say how the side's parameters are made of the plain module's.
    requested_map: Mapping[str, WeightSource] = field(default_factory=dict)
    #: The model's own way to put the plain module in another dtype, applied after our cast.
    recast: Callable[[nn.Module, torch.dtype], nn.Module] = lambda module, dtype: module
    _map: WeightMap | None = None

    @property
    def abilities(self) -> Abilities:
        stated = self.implementation
        return Abilities(
            gradients=stated.backward, float64=stated.float64, function=True, modules=True
        )

    @cached_property
    def _source(self) -> Template:
        return self._template(self.plain)

    def plain_copy(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, *, shared: bool
    ) -> nn.Module:
        module = copy_to(self._source, dtype, device, weights, lambda _: shared)
        return module if dtype is None else self.recast(module, dtype)

    def context(self, dtype: torch.dtype | None, device: torch.device) -> Context:
        example = self.example.to(device, dtype)
        return Context(
            options=self.options, example=example, dtype=dtype or self.dtype, device=device
        )

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return captured(self.plain) if self.implementation.user_code else nullcontext({})

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, writable: bool
    ) -> tuple[nn.Module, WeightMap]:
        if self.implementation.build is None:
            self._map = self._map or identity_map(self.plain)
            return self.plain_copy(dtype, device, weights, shared=not writable), self._map
        if self._map is None:
            # Each build starts unpatched, or a patch that wraps a function would wrap it twice.
            with self._capturing_patches() as patches:
                self._map, first = self._find_map()
            if first is not None and not patches and dtype is None and not weights:
                return first, self._map
        module = self._build(self.plain_copy(dtype, device, weights, shared=False), dtype, device)
        stored = weights_of(module)
        if self.requested_map:
            push(self._map.links, {**self.weights, **weights}, stored)
        if not {link.target.name for link in self._map.links} <= stored.keys():
            raise Refusal("it has other parameters each time that it is built")
        if dtype and any(t.element_size() < dtype.itemsize for t in stored.values()):
            module = private_copy(module, lambda _, t: cast(t, dtype if is_plain(t) else None))
        return module, self._map

    def _build(
        self, source: nn.Module, dtype: torch.dtype | None, device: torch.device
    ) -> nn.Module:
        assert self.implementation.build is not None
        try:
            built = load(self.implementation.build)(source, self.context(dtype, device))
        except SpecError as error:
            raise (error.within(self.role) if self.implementation.user_code else error) from None
        if not callable(built):
            raise Refusal(
                f"its function returned {type(built).__name__}; it must return a module or callable"
            )
        return source if built is source else set_mode(as_module(built), self.train)

    def _find_map(self) -> tuple[WeightMap, nn.Module | None]:
        """Pair the weights on a build in which they all differ: ones and zeros would be ambiguous.
        If no weight had to change for that, as in a trained model, the build is returned too."""
        if not self.implementation.backward and not self.requested_map:
            return WeightMap(), None
        marked = {
            name: tensor.detach() + _noise(tensor, self.seed, name)
            for name, tensor in self.weights.items()
            if isinstance(tensor, nn.Parameter) and is_constant(tensor)
        }
        stored_on = next((tensor.device for tensor in self.weights.values()), self.device)
        plain = self.plain_copy(None, stored_on, marked, shared=True)
        source = self.plain_copy(None, self.device, marked, shared=False)
        before = distinct(weights_of(source))
        module = self._build(source, None, self.device)
        if self.requested_map:
            known = requested_links(self.requested_map, plain, module, f"{self.role}.weights")
            push(known, weights_of(plain), weights_of(module))
        else:
            # A tensor that the function kept is recognised whatever it is now called.
            names = {id(tensor): name for name, tensor in before.items()}
            known = [
                Link(Piece(names[id(tensor)]), Piece(name))
                for name, tensor in distinct(weights_of(module)).items()
                if id(tensor) in names and tensor.shape == self.weights[names[id(tensor)]].shape
            ]
        return establish(plain, module, known), None if marked else module


def _noise(tensor: Tensor, seed: int, name: str) -> Tensor:
    drawn = torch.rand(tensor.shape, generator=generator(seed, "marks", name), device="cpu")
    return (0.5 * drawn).to(tensor)
