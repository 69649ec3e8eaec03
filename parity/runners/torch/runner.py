"""A side of a comparison: something that can be had in any dtype and with any weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.descriptors import Implementation
from parity.core.errors import Refusal, SideError, SpecError
from parity.core.registry import load
from parity.report.schema import Environment
from parity.runners.devices import float64_device, seed_generators
from parity.runners.example import Example, cast
from parity.runners.isolation import Switches, switched
from parity.runners.torch.context import Context
from parity.runners.torch.copying import (
    Template,
    as_module,
    distinct,
    is_plain,
    modules_of,
    private_copy,
)
from parity.runners.torch.instance import Instance, generator
from parity.runners.torch.patches import Patches, captured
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

Weights = Mapping[str, Tensor]


@dataclass(kw_only=True)
class Side(ABC):
    role: str
    name: str
    implementation: Implementation
    #: The plain module in the job's dtype, under this side's config. Never run, never changed.
    plain: nn.Module
    device: torch.device
    dtype: torch.dtype
    seed: int
    train: bool = False
    settings: dict[str, Any] = field(default_factory=dict)
    optimizer: Mapping[str, Any] = field(default_factory=dict)
    announce: Callable[[str, str], None] = lambda role, stage: None
    #: Where it runs or was recorded, if that is not here.
    environment: Environment | None = None
    #: Torch's settings that it changed while it was built, which hold only while it runs.
    switches: Switches = field(default_factory=dict)

    @cached_property
    def weights(self) -> dict[str, Tensor]:
        """The plain module's floating-point tensors, each under its first name."""
        return distinct(weights_of(self.plain))

    @cached_property
    def elements(self) -> int:
        return sum(tensor.numel() for tensor in self.weights.values())

    @cached_property
    def instances(self) -> dict[torch.dtype | None, Instance]:
        """Those with the weights as given, kept so that state left by one call meets the next."""
        return {}

    @property
    def given(self) -> Instance:
        if None not in self.instances:
            self.instances[None] = self.instance()
        return self.instances[None]

    def instance(
        self, dtype: torch.dtype | None = None, weights: Weights | None = None, *, own: bool = False
    ) -> Instance:
        """A new instance with some of the plain module's `weights` replaced.

        `dtype` None is the job's, with nothing cast; a wider one is a true one. Unless it is to
        `own` them, its parameters may share memory with other instances' and must not be changed.
        """
        promoted = dtype == torch.float64
        device = float64_device(self.device) if promoted else self.device
        stage = "float64 build" if promoted else "build"
        self.announce(self.role, stage)
        seed_generators(self.seed, device)
        try:
            with switched({}) as changed, self._capturing() as patches:
                module, weight_map = self._make(dtype, device, weights or {}, own)
        except SpecError:
            raise
        except (Exception, SystemExit) as error:
            raise SideError(self.role, stage, error) from error
        # A function may change settings only the first time that it is called.
        self.switches = self.switches | changed
        return Instance(
            role=self.role,
            module=module,
            map=weight_map,
            plain=self.weights,
            device=device,
            dtype=dtype,
            job_dtype=self.dtype,
            promoted=promoted,
            seed=self.seed,
            switches=self.switches,
            patches=patches,
            announce=self.announce,
        )

    def _capturing(self) -> AbstractContextManager[Patches]:
        return captured(self.plain) if self.implementation.name == "python" else nullcontext({})

    def in_eval_mode(self) -> "Side":
        return replace(self, train=False)

    @abstractmethod
    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]: ...

    def _copy(
        self,
        template: Template,
        dtype: torch.dtype | None,
        device: torch.device,
        weights: Weights,
        shared: Callable[[str], bool],
    ) -> nn.Module:
        def convert(name: str, tensor: Tensor) -> Tensor:
            source = weights.get(name, tensor)
            moved = source.to(device) if source.device.type == "mps" else source
            moved = cast(moved, dtype if is_plain(tensor) else None).to(device)
            # A pass may write to a buffer, so those are never shared.
            reusable = isinstance(template.tensors[name], nn.Parameter) and shared(name)
            return moved.clone() if moved is source and not reusable else moved

        return template.copy(convert)

    def _template(self, module: nn.Module) -> Template:
        """`module` in this side's mode. It shares its tensors with `module`."""
        return Template(set_mode(private_copy(module, lambda _, tensor: tensor), self.train))


def set_mode(module: nn.Module, train: bool) -> nn.Module:
    # The mode of an exported or frozen program was fixed when it was traced.
    with suppress(NotImplementedError, AttributeError):
        module.train(train)
    registered = set(module.modules())
    for hidden in modules_of(module):
        if hidden not in registered:
            hidden.training = train
    module.training = train
    return module


@dataclass(kw_only=True)
class BuiltSide(Side):
    """A side that a function builds from a copy of the plain module, and so from any weights."""

    options: Any
    example: Example
    requested: Mapping[str, WeightSource] = field(default_factory=dict)
    #: The model's own way to put the plain module in another dtype, applied after ours.
    recast: Callable[[nn.Module, torch.dtype], nn.Module] = lambda module, dtype: module
    _map: WeightMap | None = None

    @cached_property
    def _source(self) -> Template:
        return self._template(self.plain)

    def _plain_copy(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, *, shared: bool
    ) -> nn.Module:
        module = self._copy(self._source, dtype, device, weights, lambda _: shared)
        return module if dtype is None else self.recast(module, dtype)

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        if self.implementation.build is None:
            self._map = self._map or identity_map(self.plain)
            return self._plain_copy(dtype, device, weights, shared=not own), self._map
        if self._map is None:
            # Each build starts unpatched, or a patch that wraps a function would wrap it twice.
            with self._capturing() as patches:
                self._map, first = self._establish()
            if first is not None and not patches and dtype is None and not weights:
                return first, self._map
        module = self._build(self._plain_copy(dtype, device, weights, shared=False), dtype, device)
        stored = weights_of(module)
        if self.requested:
            push(self._map.links, {**self.weights, **weights}, stored)
        if not {link.target.name for link in self._map.links} <= stored.keys():
            raise Refusal("it has other parameters each time that it is built")
        if dtype and any(t.element_size() < dtype.itemsize for t in stored.values()):
            module = private_copy(module, lambda _, t: cast(t, dtype if is_plain(t) else None))
        return module, self._map

    def _build(
        self, source: nn.Module, dtype: torch.dtype | None, device: torch.device
    ) -> nn.Module:
        context = Context(
            options=self.options,
            example=self.example.to(device, dtype),
            dtype=dtype or self.dtype,
            device=device,
        )
        try:
            built = load(self.implementation.build or "")(source, context)
        except SpecError as error:
            raise (
                error.within(self.role) if self.implementation.name == "python" else error
            ) from None
        if not callable(built):
            raise Refusal(
                f"its function returned {type(built).__name__}; it must return a module or callable"
            )
        return source if built is source else set_mode(as_module(built), self.train)

    def _establish(self) -> tuple[WeightMap, nn.Module | None]:
        """Map a build whose weights are all distinct, where ones and zeros would be ambiguous.
        That build is returned too if its weights are the ones given, as trained ones are."""
        if not self.implementation.backward and not self.requested:
            return WeightMap(), None
        marked = {
            name: tensor.detach() + _noise(tensor, self.seed, name)
            for name, tensor in self.weights.items()
            if isinstance(tensor, nn.Parameter) and is_constant(tensor)
        }
        plain = self._plain_copy(None, self.plain_device, marked, shared=True)
        source = self._plain_copy(None, self.device, marked, shared=False)
        before = distinct(weights_of(source))
        module = self._build(source, None, self.device)
        if self.requested:
            known = requested_links(self.requested, plain, module, f"{self.role}.weights")
            push(known, weights_of(plain), weights_of(module))
        else:
            # A tensor that the function kept is known whatever it is now called.
            names = {id(tensor): name for name, tensor in before.items()}
            known = [
                Link(Piece(names[id(tensor)]), Piece(name))
                for name, tensor in distinct(weights_of(module)).items()
                if id(tensor) in names and tensor.shape == self.weights[names[id(tensor)]].shape
            ]
        return establish(plain, module, known), None if marked else module

    @property
    def plain_device(self) -> torch.device:
        return next((tensor.device for tensor in self.weights.values()), self.device)


def _noise(tensor: Tensor, seed: int, name: str) -> Tensor:
    drawn = torch.rand(tensor.shape, generator=generator(seed, "marks", name), device="cpu")
    return (0.5 * drawn).to(tensor)


@dataclass(kw_only=True)
class GivenSide(Side):
    """A finished module. It takes other weights only through its map."""

    #: A private copy, never run and never changed.
    module: nn.Module
    map: WeightMap

    @cached_property
    def _source(self) -> Template:
        return self._template(self.module)

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        written = {link.target.name for link in self.map.links if link.source.name in weights}
        module = self._copy(self._source, dtype, device, {}, lambda n: not own and n not in written)
        if written:
            push(self.map.links, weights, weights_of(module))
        return module, self.map
