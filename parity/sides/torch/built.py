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
from parity.sides.devices import generator
from parity.sides.example import Example, cast
from parity.sides.request import Weights
from parity.sides.runner import Abilities
from parity.sides.torch.context import Context
from parity.sides.torch.copying import (
    Template,
    as_module,
    distinct,
    is_plain,
    private_copy,
    set_mode,
)
from parity.sides.torch.patches import Patches, apply, captured
from parity.sides.torch.runner import TorchRunner, Wanted, copy_to, linked_copy
from parity.sides.torch.weights.inference import is_constant, same_values
from parity.sides.torch.weights.links import Link, Piece, push
from parity.sides.torch.weights.mapping import (
    WeightMap,
    establish,
    identity_map,
    requested_links,
    weights_of,
)
from parity.sides.torch.weights.sharing import can_be_shared, writes_to_matrices
from parity.sides.torch.weights.storage import stored_copy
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
    #: Of a streamed model, the first build and its patches. Later instances are copies of it.
    _first: tuple[Template, Patches] | None = field(default=None, init=False)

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
        if self.is_streamed and dtype is None:
            return self._large_copy(device, weights, shared=shared)
        module = copy_to(self._source, Wanted(dtype, device, weights, writable=not shared))
        return module if dtype is None else self.recast(module, dtype)

    def _large_copy(self, device: torch.device, weights: Weights, *, shared: bool) -> nn.Module:
        wanted = Wanted(None, device, weights, streamed=self.placement.weights_on_host)
        module = copy_to(self._source, wanted)
        # Our own builds write to no matrix.
        ours = (self.implementation.build or "").startswith("parity.")
        theirs = self.implementation.user_code or not ours
        for name, weight in () if shared else module.named_parameters():
            source = weights.get(name, self.weights.get(name))
            if source is not None and weight.data_ptr() == source.data_ptr():
                weight.data = (
                    stored_copy(weight) if theirs or not can_be_shared(weight) else weight.data
                )
        return module

    def context(self, dtype: torch.dtype | None, device: torch.device) -> Context:
        example = self.example.to(device, dtype)
        return Context(
            options=self.options, example=example, dtype=dtype or self.dtype, device=device
        )

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return captured(self.plain) if self.implementation.user_code else nullcontext({})

    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]:
        dtype, device, weights = wanted[:3]
        if self.implementation.build is None:
            self._map = self._map or identity_map(self.plain)
            if wanted.streamed:
                return copy_to(self._source, wanted), self._map
            return self.plain_copy(dtype, device, weights, shared=not wanted.writable), self._map
        if not self.is_streamed:
            return self._built(dtype, device, weights)
        if self._first is None:
            with self._capturing_patches() as patches:
                module, weight_map = self._built(None, self.device, {})
                self._share_unchanged(module, weight_map)
            self._first = Template(module), patches
        assert self._map is not None
        if weights and (self._map.derived or not weights.keys() <= self._map.by_source.keys()):
            rebuilt = Template(self._built(None, self.device, weights)[0])
            return copy_to(rebuilt, wanted._replace(weights={})), self._map
        apply(self._first[1])
        return linked_copy(self._first[0], self._map, wanted), self._map

    def _share_unchanged(self, module: nn.Module, weight_map: WeightMap) -> None:
        """Free the matrices that the build was given copies of, and left as they were."""
        stored, copies = weights_of(module), []
        for link in weight_map.links:
            source, own = self.weights[link.source.name], stored[link.target.name]
            alike = (source.shape, source.dtype, source.device) == (
                own.shape,
                own.dtype,
                own.device,
            )
            whole = link == Link(Piece(link.source.name), Piece(link.target.name))
            shareable = (
                can_be_shared(source) and can_be_shared(own) and isinstance(own, nn.Parameter)
            )
            if alike and whole and shareable and source.data_ptr() != own.data_ptr():
                copies.append((link.source.name, source, own))
        if copies and not writes_to_matrices(module, self.example, train=self.train):
            for name, source, own in copies:
                own.data = (
                    self.borrowed.take(name, source) if same_values(source, own) else own.data
                )

    def _built(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights
    ) -> tuple[nn.Module, WeightMap]:
        if self._map is None:
            # Each build starts unpatched, or a patch that wraps a function would wrap it twice.
            with self._capturing_patches() as patches:
                self._map, first = self._find_map()
            if first is not None and dtype is None and not weights:
                apply(patches)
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

    def _apply(self, source: nn.Module, dtype: torch.dtype | None, device: torch.device) -> Any:
        assert self.implementation.build is not None
        return load(self.implementation.build)(source, self.context(dtype, device))

    def _build(
        self, source: nn.Module, dtype: torch.dtype | None, device: torch.device
    ) -> nn.Module:
        try:
            built = self._apply(source, dtype, device)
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
        marked = marks(self.weights, self.seed, is_constant)
        if marked and self.is_streamed:
            # A second build is dear, and needless if the function kept each of those tensors.
            weight_map, module, kept = self._build_and_pair({})
            if kept >= marked.keys():
                return weight_map, module
            del module
        weight_map, module, _ = self._build_and_pair(marked)
        return weight_map, None if marked else module

    def _build_and_pair(self, marked: Weights) -> tuple[WeightMap, nn.Module, set[str]]:
        """The last is the weights whose counterparts did not have to be inferred."""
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
        return establish(plain, module, known), module, {link.source.name for link in known}


def marks(weights: Weights, seed: int, wanted: Callable[[Tensor], bool]) -> dict[str, Tensor]:
    """The `wanted` parameters, with noise added by which each can be recognised."""
    return {
        name: tensor.detach() + _noise(tensor, seed, name)
        for name, tensor in weights.items()
        if isinstance(tensor, nn.Parameter) and wanted(tensor)
    }


def _noise(tensor: Tensor, seed: int, name: str) -> Tensor:
    drawn = torch.rand(tensor.shape, generator=generator(seed, "marks", name), device="cpu")
    return (0.5 * drawn).to(tensor)
