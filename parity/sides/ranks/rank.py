"""What one rank does: it builds its part of the side, and runs it when the judge asks."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn

from parity.core.errors import Refusal
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import upstream_gradient
from parity.sides.ranks import tensors
from parity.sides.ranks.pairing import shard_links
from parity.sides.request import Request, Weights, call_once
from parity.sides.result import Key, Result
from parity.sides.runner import Abilities
from parity.sides.shards import Shard
from parity.sides.torch import optimizer
from parity.sides.torch.built import marks
from parity.sides.torch.calls import Invocation, intercepted
from parity.sides.torch.copying import as_module, set_mode
from parity.sides.torch.gradients import take_gradient
from parity.sides.torch.instance import Instance
from parity.sides.torch.internals import without_modes
from parity.sides.torch.patches import Patches, captured
from parity.sides.torch.runner import TorchRunner, Wanted, copy_to
from parity.sides.torch.weights.mapping import WeightMap, is_learnt
from parity.sides.torch.weights.names import same_names_of
from parity.spec.optimizer import OptimizerSettings


class Share(NamedTuple):
    """A rank's data-parallel group, and the number of such groups."""

    group: int = 0
    groups: int = 1

    def of(self, upstream: Tensor) -> Tensor:
        """Its rows of the upstream gradient, scaled so that the groups' mean is the whole."""
        by_row = upstream.ndim > 1 and len(upstream) >= self.groups
        shape = (len(upstream), *[1] * (upstream.ndim - 1)) if by_row else upstream.shape
        # A scalar goes to the last group, so a side that uses only rank 0's gradient fails.
        places = torch.arange(torch.Size(shape).numel(), device=upstream.device).view(shape) - 1
        return (upstream * self.groups).where(places % self.groups == self.group, 0)


@dataclass(frozen=True, kw_only=True)
class _Instance(Instance):
    @cached_property
    def holdings(self) -> tensors.Holdings:
        with without_modes():
            return tensors.Holdings(self.module, self.map, self.plain)

    def _backward(
        self,
        outputs: Mapping[str, Tensor],
        leaves: Mapping[str, Tensor],
        example: Example,
        result: Result,
        *_: Any,
    ) -> None:
        # With no `inputs`: FSDP and DDP reduce in hooks on tensors of their own.
        live = {name: output for name, output in outputs.items() if output.requires_grad}
        upstream = [
            upstream_gradient(name, output, example, self.seed, self.job_dtype)
            for name, output in live.items()
        ]
        torch.autograd.backward(list(live.values()), upstream)
        result.tensors |= {Key("input_grad", name): take_gradient(t) for name, t in leaves.items()}


@dataclass(kw_only=True, eq=False)
class RankRunner(TorchRunner):
    #: From a copy of the plain module, to this rank's part of the side.
    build: Callable[[nn.Module], Any] | None = None
    #: Or that part itself, which cannot be copied and so is run in place.
    finished: nn.Module | None = None
    _map: WeightMap | None = field(default=None, repr=False)

    @property
    def abilities(self) -> Abilities:
        return Abilities(gradients=True, float64=True, function=True, inner_values=True)

    @property
    def is_streamed(self) -> bool:
        return False

    def _capturing_patches(self) -> AbstractContextManager[Patches]:
        return captured(self.plain) if self.build else nullcontext({})

    def _built(self, wanted: Wanted) -> nn.Module:
        if self.finished is not None:
            return self.finished
        assert self.build is not None
        built = self.build(copy_to(self._template(self.plain), wanted._replace(writable=True)))
        if not callable(built):
            raise Refusal(f"its function returned {type(built).__name__}; it must return a module")
        return set_mode(as_module(built), self.train)

    def _make(self, wanted: Wanted) -> tuple[nn.Module, WeightMap]:
        if self._map is None:
            with self._capturing_patches():
                self._map = self._find_map()
        return self._built(wanted), self._map

    def _find_map(self) -> WeightMap:
        """If the side can be rebuilt, noise is added to the weights, so that each is unique."""
        marked = marks(self.weights, self.seed, lambda _: self.finished is None)
        own = tensors.stored(self._built(Wanted(None, self.device, marked)))
        sources = {**self.weights, **marked}
        targets = {name: tensors.plain_copy(tensor) for name, tensor in own.items()}
        links = shard_links(sources, targets)
        paired = {link.target.name for link in links}
        differing = (
            name
            for target, name in same_names_of(sources, targets).items()
            if target not in paired
            and is_learnt(name, self.weights[name])
            and sources[name].shape == targets[target].shape
        )
        derived = (name for name in targets if name not in paired)
        return WeightMap(tuple(links), tuple(derived), tuple(differing))

    def _new_instance(self, wanted: Wanted) -> "_Instance":
        instance = _Instance(**vars(super()._new_instance(wanted)))
        instance.holdings  # noqa: B018 (It must see FSDP's shards, before any pass.)
        return instance

    def own_instance(self, dtype: torch.dtype | None, weights: Weights, **how: bool) -> _Instance:
        instance = self.instance(dtype, weights, **how)
        assert isinstance(instance, _Instance)
        return instance


def _call(share: Share, module: Any, inputs: Example) -> Any:
    def local(_: str, tensor: Tensor) -> Tensor:
        tensor = tensors.whole(tensor)
        if share.groups > 1 and tensor.requires_grad:
            (tensor := tensor.view_as(tensor)).register_hook(share.of)
        return tensor

    return tree.map_tensors(local, call_once(module, inputs))


@contextmanager
def _watching(module: nn.Module, values: dict[str, Tensor]) -> Iterator[None]:
    def keep(name: str, tensor: Tensor) -> None:
        with without_modes():
            values[name] = tensors.plain_copy(tensor)

    def around(invocation: Invocation) -> Any:
        name = f"{invocation.call.name} #{invocation.call.number}"
        for tensor in list(tree.tensors((invocation.args, invocation.kwargs)).values())[:1]:
            keep(f"the input of {name}", tensor)
        returned = invocation.run()
        for tensor in list(tree.tensors(returned).values())[:1]:
            keep(f"the output of {name}", tensor)
            if tensor.requires_grad:
                tensor.register_hook(partial(keep, f"the gradient of {name}"))
        return returned

    with intercepted(dict(module.named_modules()), around):
        yield


@contextmanager
def _unchanged(module: nn.Module, train: bool) -> Iterator[None]:
    """Restores the modes and gradients of the caller's own module after a pass."""
    modes = [(part, part.training) for part in module.modules()]
    gradients = [(tensor, tensor.grad) for tensor in tensors.stored(module).values()]
    try:
        for tensor, _ in gradients:
            tensor.grad = None
        set_mode(module, train)
        yield
    finally:
        for part, training in modes:
            part.training = training
        for tensor, gradient in gradients:
            tensor.grad = gradient


class Rank:
    """Every rank is asked the same thing at the same time, so its methods may communicate. Its
    results hold no `tensors`, only `shards`: one for each tensor, or none if that is missing."""

    def __init__(self, device: torch.device, own: Callable[..., Any] | None = None) -> None:
        """`own` is the side, if this process has it already."""
        self._device, self._own = device, own
        self._weights: Weights = {}
        self._optimizers: list[tuple[tensors.Holdings, Any, torch.dtype]] = []

    def open(self, make: Callable[[], tuple[nn.Module, Any]], fields: dict[str, Any]) -> None:
        plain, side = make()
        if isinstance(side, nn.Module):
            side.to(self._device, fields["dtype"])
        side = side if self._own is None else self._own
        how: dict[str, Any] = {"finished" if isinstance(side, nn.Module) else "build": side}
        self._runner = RankRunner(**fields, **how, plain=plain, device=self._device)
        self._runner.instance()

    def differing_weights(self) -> tuple[str, ...]:
        return self._runner.weight_map.differing

    def run(
        self, request: Request, mode: dict[str, Any], shares: list[Share], altered: int | None
    ) -> Result:
        """The rank that is `altered` gets other data than the rest."""
        if any(getattr(self._runner, key) != value for key, value in mode.items()):
            self._runner = replace(self._runner, **mode)
        runner, rank, example = self._runner, dist.get_rank(), request.example
        if rank == altered:
            data = {name: t for name, t in example.tensors().items() if name in example.data}
            example = example.with_values({name: t.roll(1) for name, t in data.items()})
        # A build is kept for as long as the same weights are asked for.
        same = request.weights.keys() == self._weights.keys() and all(
            torch.equal(tensor, self._weights[name]) for name, tensor in request.weights.items()
        )
        self._weights = self._weights if same or not request.weights else request.weights
        weights = self._weights if request.weights else {}
        call = partial(_call, shares[rank])
        request = replace(request, example=example, weights=weights, call=call, guarded=False)
        instance = runner.own_instance(request.dtype, weights, fresh=request.fresh)
        values: dict[str, Tensor] = {}
        with (
            nullcontext() if runner.finished is None else _unchanged(runner.finished, runner.train),
            _watching(instance.module, values) if request.inner_values else nullcontext(),
        ):
            try:
                result = runner.run_on(instance, request)
                gradients, unpaired = instance.holdings.take_gradients()
                # DDP and DTensor set themselves up in their first two passes, with other operators.
                for _ in range(2 * (request.trace and request.grad)):
                    tensors.reshard(instance.module)
                    result.operators = runner.run_on(instance, request).operators
                    instance.holdings.set_gradients({})
            finally:
                instance.holdings.set_gradients({})
                tensors.reshard(instance.module)
        shards = {
            key: [] if tensor is None else [Shard(rank, tensors.plain_copy(tensor))]
            for key, tensor in result.tensors.items()
        }
        result.has_unmapped_gradients = result.has_extra_trainable_weights = unpaired
        shards |= gradients if request.backward else {}
        return replace(result, tensors={}, inner_values=values, shards=shards)

    def forget(self) -> None:
        self._runner.forget()

    def new_optimizer(self, settings: OptimizerSettings, dtype: torch.dtype) -> int:
        holdings = self._runner.own_instance(dtype, {}, writable=True).holdings
        made = optimizer.make_optimizer(settings, holdings.trained.values())
        self._optimizers.append((holdings, made, dtype))
        return len(self._optimizers) - 1

    def step(self, number: int, gradients: Weights) -> Result:
        holdings, made, dtype = self._optimizers[number]
        holdings.set_gradients(gradients)
        optimizer.step(made, dtype)
        weights = holdings.shards(holdings.trained)
        shards = {Key("weight", n): [each] for n, each in weights.items()}
        states = {name: optimizer.state_of(made, t) for name, t in holdings.trained.items()}
        for key in sorted({key for state in states.values() for key in state}):
            values = {name: state[key] for name, state in states.items() if key in state}
            shaped = {n: t for n, t in values.items() if t.shape == holdings.trained[n].shape}
            found = holdings.shards(shaped)
            if counts := [tensors.plain_copy(t) for t in values.values() if not t.ndim]:
                # A number for each shard, such as its norm, says nothing of the whole weight.
                alike = all(torch.equal(count, counts[0]) for count in counts)
                found = dict.fromkeys(weights if alike else (), Shard(dist.get_rank(), counts[0]))
            shards |= {optimizer.state_key(key, name): [each] for name, each in found.items()}
        return Result(shards=shards)
