"""The runners for a torch module in this process. `built.py` has the one for a spec's side."""

from abc import abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass, field
from functools import cached_property

import torch
from torch import Tensor, nn

from parity.judge.dtypes import float64_device
from parity.runners.devices import seed_generators
from parity.runners.example import cast
from parity.runners.isolation import Switches, switched
from parity.runners.request import Request, Weights
from parity.runners.result import Result
from parity.runners.runner import Abilities, Runner, running
from parity.runners.torch.copying import Template, is_plain, modules_of, private_copy
from parity.runners.torch.instance import Instance
from parity.runners.torch.patches import Patches
from parity.runners.torch.weights.links import push
from parity.runners.torch.weights.mapping import WeightMap, weights_of
from parity.runners.tracing import traced

_ByDtype = dict[torch.dtype | None, Instance]


@dataclass(kw_only=True, eq=False)
class TorchRunner(Runner):
    #: Torch's settings that it changed while it was built.
    switches: Switches = field(default_factory=dict)
    # Instances are kept, so that state left by one call meets the next: those with the original
    # weights, and those with the replacements that were last asked for.
    _original: _ByDtype = field(default_factory=dict, init=False)
    _replaced: tuple[Weights | None, _ByDtype] | None = field(default=None, init=False)

    @abstractmethod
    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, writable: bool
    ) -> tuple[nn.Module, WeightMap]: ...

    def _run(self, request: Request) -> Result:
        instance = self.instance(request.dtype, request.weights, fresh=request.fresh)
        if not request.trace:
            return instance.run(request)
        with traced() as trace:
            result = instance.run(request)
        result.events, result.operators = trace.events, trace.operators
        return result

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
    ) -> Instance:
        self.check_dtype(dtype)
        if fresh or writable or (dtype and self.is_large):
            return self._new_instance(dtype, weights or {}, writable)
        kept = self._original
        if weights:
            if self._replaced is None or self._replaced[0] is not weights:
                self._replaced = weights, {}
            kept = self._replaced[1]
        elif self.is_large:
            self._replaced = None
        if dtype not in kept:
            kept[dtype] = self._new_instance(dtype, weights or {}, False)
        return kept[dtype]

    def _new_instance(
        self, dtype: torch.dtype | None, weights: Weights, writable: bool
    ) -> Instance:
        float64 = dtype == torch.float64
        device = float64_device(self.device) if float64 else self.device
        with running(self.progress, self.role, "float64 build" if float64 else "build"):
            seed_generators(self.seed, device)
            with switched({}) as changed, self._capturing_patches() as patches:
                module, weight_map = self._make(dtype, device, weights, writable)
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
        return Abilities(gradients=True, float64=True, rebuilds=False, function=True, modules=True)

    @cached_property
    def _source(self) -> Template:
        return self._template(self.module)

    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, writable: bool
    ) -> tuple[nn.Module, WeightMap]:
        written = {link.target.name for link in self.map.links if link.source.name in weights}
        module = copy_to(
            self._source, dtype, device, {}, lambda n: not writable and n not in written
        )
        if written:
            push(self.map.links, weights, weights_of(module))
        return module, self.map


def copy_to(
    template: Template,
    dtype: torch.dtype | None,
    device: torch.device,
    weights: Weights,
    may_share: Callable[[str], bool],
) -> nn.Module:
    """A copy of the module on `device`, in `dtype`, with some of its `weights` replaced."""

    def convert(name: str, tensor: Tensor) -> Tensor:
        source = weights.get(name, tensor)
        moved = source.to(device) if source.device.type == "mps" else source
        moved = cast(moved, dtype if is_plain(tensor) else None).to(device)
        # A pass may write to a buffer, so those are never shared.
        shared = isinstance(template.tensors[name], nn.Parameter) and may_share(name)
        return moved.clone() if moved is source and not shared else moved

    return template.copy(convert)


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
