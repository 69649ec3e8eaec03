"""The runners for a torch module in this process. `built.py` has the one for a spec's side."""

import re
from abc import abstractmethod
from collections.abc import Collection
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple

import torch
from torch import Tensor, nn

from parity.core.errors import Raised, SideError, Unsupported, describe, is_out_of_memory
from parity.judge.dtypes import float64_device, has_float64
from parity.sides.devices import current_device, seed_generators
from parity.sides.example import Example, cast
from parity.sides.instructions import noting_instructions
from parity.sides.isolation import Switches, switched
from parity.sides.memory import give_back
from parity.sides.request import Request, Weights
from parity.sides.result import Result
from parity.sides.runner import Abilities, Runner, running
from parity.sides.torch.arithmetic.streaming import can_be_streamed
from parity.sides.torch.copying import Template, is_plain, private_copy, set_mode
from parity.sides.torch.dropout import zero_rates
from parity.sides.torch.indices import IndexCheck
from parity.sides.torch.instance import Instance
from parity.sides.torch.patches import Patches
from parity.sides.torch.result_arguments import ResultArguments
from parity.sides.torch.weights.links import push
from parity.sides.torch.weights.mapping import WeightMap, weights_of
from parity.sides.tracing import Trace, traced

_NO_OPERATOR = re.compile(
    r"NotImplementedError|not (implemented|supported)|(doesn't|does not) support"
)
_ByDtype = dict[torch.dtype | None, Instance]


class Wanted(NamedTuple):
    """The copy of a side that is to be made. See `Runner.instance`."""

    dtype: torch.dtype | None
    device: torch.device
    weights: Weights
    writable: bool = False
    streamed: bool = False


@dataclass(kw_only=True, eq=False)
class TorchRunner(Runner):
    #: Torch's settings that it changed while it was built.
    switches: Switches = field(default_factory=dict)
    # Instances are kept, so that state left by one call meets the next: those with the original
    # weights, and those with the replacements that were last asked for.
    _original: _ByDtype = field(default_factory=dict, init=False)
    _replaced: tuple[Weights | None, _ByDtype] | None = field(default=None, init=False)

    @abstractmethod
    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]: ...

    def _run(self, request: Request) -> Result:
        if not request.module:
            self.check_indices(request.example)
        try:
            return self._run_in_place(request)
        except Raised as error:
            lacking = is_out_of_memory(error.cause) or _NO_OPERATOR.search(describe(error))
            if (
                not lacking
                or request.dtype is None
                or self.device.type == "cpu"
                or self.placement.oracle_on_host
            ):
                raise
            if self.role != "reference":  # Its kernels are the device's, so it is only not widened.
                raise SideError(self.role, error.stage, Unsupported(describe(error))) from None
        self.placement = replace(self.placement, oracle_on_host=True)
        self.forget()
        give_back()
        return self._run_in_place(request)

    def _run_in_place(self, request: Request) -> Result:
        instance = self.instance(request.dtype, request.weights, fresh=request.fresh, streamed=True)
        return self.run_on(instance, request)

    @cached_property
    def _index_check(self) -> IndexCheck:
        return IndexCheck(self)

    def check_indices(self, example: Example) -> None:
        if self.role == "reference" and self.device.type != "cpu":
            self._index_check.check(example)

    def run_on(self, instance: Instance, request: Request) -> Result:
        if self.contract.outputs and not request.module:
            self._result_arguments.prepare(request.example)
        with ExitStack() as stack:
            trace = stack.enter_context(traced()) if request.trace else Trace()
            instructions = (
                stack.enter_context(noting_instructions()) if request.instructions else []
            )
            result = instance.run(request)
        result.events, result.operators = trace.events, trace.operators
        result.instructions = instructions
        return result

    @cached_property
    def _result_arguments(self) -> ResultArguments:
        return ResultArguments(self.contract.outputs, self.plain, self.device)

    def forget(self) -> None:
        self._original, self._replaced = {}, None

    def function(self) -> nn.Module:
        return self.instance().module

    def running(self, stage: str) -> AbstractContextManager[None]:
        return self.instance().running(stage)

    @property
    def weight_map(self) -> WeightMap:
        return self.instance().map

    def instance(
        self,
        dtype: torch.dtype | None = None,
        weights: Weights | None = None,
        *,
        fresh: bool = False,
        writable: bool = False,
        streamed: bool = False,
    ) -> Instance:
        self.check_dtype(dtype)
        on_host = dtype is not None and self.placement.oracle_on_host
        device = float64_device(self.device) if dtype == torch.float64 else self.device
        streamed = (streamed and dtype is not None) or self.placement.weights_on_host
        wanted = Wanted(
            dtype,
            torch.device("cpu") if on_host else device,
            weights or {},
            writable,
            streamed and self.is_streamed and not writable,
        )
        if fresh or writable or (dtype and (self.is_large or self.is_streamed)):
            return self._new_instance(wanted)
        kept = self._original
        if weights:
            if self._replaced is None or self._replaced[0] is not weights:
                self._replaced = weights, {}
            kept = self._replaced[1]
        elif self.is_large:
            self._replaced = None
        if dtype not in kept:
            kept[dtype] = self._new_instance(wanted)
        return kept[dtype]

    def _new_instance(self, wanted: Wanted) -> Instance:
        dtype, device = wanted.dtype, wanted.device
        float64 = dtype == torch.float64
        with running(self.progress, self.role, "float64 build" if float64 else "build"):
            seed_generators(self.seed, device)
            with (
                current_device(device),
                switched({}) as changed,
                self._capturing_patches() as patches,
            ):
                module, weight_map = self._make(wanted)
        if self.contract.outputs:
            self._result_arguments.adapt(module)
        if not self.dropout:
            zero_rates(module)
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
            seed=self.seed,
            switches=self.switches,
            patches=patches,
            progress=self.progress,
            streamed=wanted.streamed,
            is_large=self.is_large or self.part_of_large,
            full_precision=self.full_precision,
            dropout=self.dropout,
            autocast=None if dtype else self.autocast,
            emulates_tf32=self.emulates_tf32,
            returns_arguments=bool(self.contract.outputs),
        )

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return nullcontext({})

    def _template(self, module: nn.Module) -> Template:
        """`module` in this side's mode. It shares its tensors with `module`."""
        return Template(set_mode(private_copy(module, lambda _, tensor: tensor), self.train))


@dataclass(kw_only=True, eq=False)
class ModuleRunner(TorchRunner):
    """A finished module, as given to `compare`. It takes other weights only through its map."""

    #: A private copy, never run and never changed.
    module: nn.Module
    map: WeightMap
    #: Those of the side that it is a module of.
    patches: Patches = field(default_factory=dict)

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return nullcontext(self.patches)

    @property
    def abilities(self) -> Abilities:
        free = not self._source.is_captured
        return Abilities(
            gradients=True,
            float64=free,
            new_weights=free,
            rebuilds=False,
            function=True,
            modules=True,
        )

    @cached_property
    def _source(self) -> Template:
        return self._template(self.module)

    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]:
        return linked_copy(self._source, self.map, wanted), self.map


@dataclass(kw_only=True, eq=False)
class ChangedRunner(TorchRunner):
    """Another side, each copy of which it changes in `_make`."""

    inner: TorchRunner

    @property
    def abilities(self) -> Abilities:
        return self.inner.abilities

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return self.inner._capturing_patches()


def linked_copy(template: Template, weight_map: WeightMap, wanted: Wanted) -> nn.Module:
    """A copy of a finished module, which gets the wanted weights through its map."""
    written = {link.target.name for link in weight_map.links if link.source.name in wanted.weights}
    module = copy_to(template, wanted._replace(weights={}), private=written)
    if written:
        push(weight_map.links, wanted.weights, weights_of(module))
    return module


def copy_to(template: Template, wanted: Wanted, private: Collection[str] = ()) -> nn.Module:
    """Unless it is `writable`, the copy shares the template's parameters, all but the `private`."""

    def convert(name: str, tensor: Tensor) -> Tensor:
        source, stored = wanted.weights.get(name, tensor), template.tensors[name]
        # A pass may write to a buffer, so those are never shared.
        shared = isinstance(stored, nn.Parameter) and not wanted.writable and name not in private
        if wanted.streamed and is_plain(stored) and can_be_streamed(stored):
            return source if shared else source.clone()
        moved = source if has_float64(source.device) else source.to(wanted.device)
        moved = cast(moved, wanted.dtype if is_plain(tensor) else None).to(wanted.device)
        return moved.clone() if moved is source and not shared else moved

    return template.copy(convert)
