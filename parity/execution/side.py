"""A side of a comparison: something that can be had in any dtype and with any weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.errors import Refusal, SideError, SpecError
from parity.execution.copying import as_module, distinct, is_plain, modules_of, private_copy
from parity.execution.devices import float64_device, seed_generators
from parity.execution.example import Example, cast
from parity.execution.instance import Instance, generator
from parity.execution.isolation import Switches, switched
from parity.models.family import Implementation
from parity.models.model import Context, unchanged
from parity.registry import load
from parity.report.schema import Environment
from parity.spec.schema import WeightSource
from parity.weights.inference import is_constant
from parity.weights.links import Link, Piece, push
from parity.weights.mapping import WeightMap, establish, identity_map, requested_links, weights_of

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

        `dtype` None is the job's, with nothing cast; float64 is true float64. Unless it is to
        `own` them, its parameters may share memory with other instances' and must not be changed.
        """
        promoted = dtype == torch.float64
        device = float64_device(self.device) if promoted else self.device
        stage = "float64 build" if promoted else "build"
        self.announce(self.role, stage)
        seed_generators(self.seed, device)
        try:
            with switched(self.switches) as changed:
                module, weight_map = self._make(dtype, device, weights or {}, own)
        except SpecError:
            raise
        except (Exception, SystemExit) as error:
            raise SideError(self.role, stage, error) from error
        self.switches = changed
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
            switches=changed,
            announce=self.announce,
        )

    def in_eval_mode(self) -> "Side":
        return replace(self, train=False)

    @abstractmethod
    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]: ...

    def _copy(
        self,
        module: nn.Module,
        dtype: torch.dtype | None,
        device: torch.device,
        weights: Weights,
        shared: Callable[[str], bool],
    ) -> nn.Module:
        parameters = {name for name, _ in module.named_parameters()}

        def convert(name: str, tensor: Tensor) -> Tensor:
            source = weights.get(name, tensor)
            moved = source.to(device) if source.device.type == "mps" else source
            moved = cast(moved, dtype if is_plain(tensor) else None).to(device)
            alias = moved is source
            return moved.clone() if alias and not (name in parameters and shared(name)) else moved

        return set_mode(private_copy(module, convert), self.train)


def set_mode(module: nn.Module, train: bool) -> nn.Module:
    with suppress(NotImplementedError):  # An exported program's mode was fixed when it was traced.
        module.train(train)
    registered = set(module.modules())
    for held in modules_of(module):
        if held not in registered:
            held.training = train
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

    def _plain_copy(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, *, shared: bool
    ) -> nn.Module:
        module = self._copy(self.plain, dtype, device, weights, lambda _: shared)
        return module if dtype is None else self.recast(module, dtype)

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        build = load(self.implementation.build)
        if build is unchanged:
            self._map = self._map or identity_map(self.plain)
            return self._plain_copy(dtype, device, weights, shared=not own), self._map
        if self._map is None:
            self._map = self._establish()
        module, _ = self._build(dtype, device, weights)
        if not {link.target.name for link in self._map.links} <= weights_of(module).keys():
            raise Refusal("it has other parameters each time that it is built")
        if dtype == torch.float64 and any(t.dtype != dtype for t in weights_of(module).values()):
            module = private_copy(module, lambda _, t: t.double() if is_plain(t) else t)
        return module, self._map

    def _build(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights
    ) -> tuple[nn.Module, list[Link]]:
        """The module, and the links that are known without looking at names or values."""
        source = self._plain_copy(dtype, device, weights, shared=False)
        before = distinct(weights_of(source))
        context = Context(
            options=self.options,
            example=self.example.to(device, dtype),
            dtype=dtype or self.dtype,
            device=device,
        )
        built = load(self.implementation.build)(source, context)
        if not callable(built):
            raise Refusal(
                f"its function returned {type(built).__name__}; it must return a module or callable"
            )
        module = as_module(built)
        if built is not source:
            set_mode(module, self.train)
        after = distinct(weights_of(module))
        if self.requested:
            links = requested_links(self.requested, self.plain, module, f"{self.role}.weights")
            values = {n: weights.get(n, t) for n, t in weights_of(self.plain).items()}
            push(links, values, weights_of(module))
            return module, links
        names = {id(tensor): name for name, tensor in before.items()}
        kept = [(names[id(t)], name) for name, t in after.items() if id(t) in names]
        return module, [
            Link(Piece(old), Piece(new))
            for old, new in kept
            if after[new].shape == self.weights[old].shape
        ]

    def _establish(self) -> WeightMap:
        """Map a build whose weights are all distinct, where ones and zeros would be ambiguous."""
        if not self.implementation.backward:
            return WeightMap()
        marked = {
            name: tensor.detach() + _noise(tensor, self.seed, name)
            for name, tensor in self.weights.items()
            if isinstance(tensor, nn.Parameter) and is_constant(tensor)
        }
        module, known = self._build(None, self.device, marked)
        plain = self._plain_copy(None, self.plain_device, marked, shared=True)
        return establish(plain, module, known)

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

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        written = {link.target.name for link in self.map.links if link.source.name in weights}
        module = self._copy(self.module, dtype, device, {}, lambda n: not own and n not in written)
        push(self.map.links, weights, weights_of(module))
        return module, self.map
