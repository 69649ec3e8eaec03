"""Makes the candidate of a pair one that runs on several ranks."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel

from parity.comparison.pair import Pair
from parity.core.errors import SideError, SpecError
from parity.core.user_code import load_function
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.sides.devices import in_a_group
from parity.sides.example import Example
from parity.sides.process.runner import Factory
from parity.sides.ranks.group import Group, JoinedGroup
from parity.sides.ranks.runner import RanksRunner
from parity.sides.ranks.spawned import SpawnedGroup
from parity.sides.request import Request, Weights
from parity.sides.runner import Runner
from parity.sides.torch.copying import as_module, private_copy
from parity.sides.torch.titles import title
from parity.sides.torch.weights.mapping import load_parameters
from parity.spec.schema import Spec

Found = TypeVar("Found")


def _from_spec(factory: Factory, target: str, weights: Weights) -> tuple[nn.Module, Any]:
    plain = factory()[0].plain
    load_parameters(plain, weights, "ranks", "the job's own process")
    return plain, load_function(target, "candidate.python")


def runner_of_spec(
    local: Runner, example: Example, ranks: int, factory: Factory, target: str
) -> RanksRunner:
    """On each rank, `factory` builds the model."""

    def sendable(plain: nn.Module) -> Callable[[], tuple[nn.Module, Any]]:
        weights = {name: tensor.detach().cpu() for name, tensor in plain.named_parameters()}
        return partial(_from_spec, factory, target, weights)

    group = SpawnedGroup(ranks, local.device)
    return RanksRunner(
        **local.common_fields(), group=group, sendable=sendable, rebuilds=True, example=example
    )


def check_over_ranks(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    spec: Spec,
    pair_with: Callable[[Callable[..., Any], Spec], Pair],
    check: Callable[[Pair], Found],
) -> Found:
    """For `compare`, with `ranks` or in the caller's own group. `pair_with` pairs the reference
    with another side in this process."""
    ranks, module = spec.candidates[0].ranks, as_module(candidate)
    if not ranks and not _communicates(module, lambda: pair_with(candidate, spec)):
        return check(pair_with(candidate, spec))
    if spec.candidates[0].weights:
        raise SpecError.at("weights", "It does not go with several ranks. Remove it.")
    builds = bool(ranks) and not isinstance(candidate, nn.Module)
    weights = [*(() if builds else module.parameters()), *as_module(reference).parameters()]
    if weights and "dtype" not in spec.model_fields_set:
        narrower = max((weights[0].dtype, weights[-1].dtype), key=rounding_unit)
        stated = {"dtype": dtype_name(narrower)} if narrower != weights[-1].dtype else {}
        spec = spec.model_copy(update=stated)

    def check_on(make_group: Callable[[torch.device], Group], sent: object) -> Found:
        pair = pair_with(reference, spec)
        runner = RanksRunner(
            **replace(pair.candidate, name=title(module, "the candidate")).common_fields(),
            group=make_group(pair.candidate.device),
            sendable=lambda plain: partial(_given, private_copy(plain, lambda _, t: t.cpu()), sent),
            rebuilds=builds,
            example=pair.example,
        )
        return check(replace(pair, candidate=runner))

    if not in_a_group():
        return check_on(partial(SpawnedGroup, ranks or 1), candidate)
    if ranks not in (None, size := dist.get_world_size()):
        raise SpecError.at("ranks", f"Got {ranks}, in a group of {size}. Write {size}.")
    device = weights[0].device if weights else torch.device("cpu")
    group = JoinedGroup(device, candidate if builds else module)
    return group.on_rank_0(lambda: check_on(lambda _: group, None))


def _given(plain: nn.Module, side: object) -> tuple[nn.Module, Any]:
    return plain, side


def _communicates(candidate: nn.Module, make_pair: Callable[[], Pair]) -> bool:
    """Whether it works with other ranks, all of which must then be comparing it too."""
    wrapped = any(isinstance(m, DistributedDataParallel | FSDPModule) for m in candidate.modules())
    if wrapped or any(isinstance(each, DTensor) for each in candidate.parameters()):
        return True
    pair, events = make_pair(), list[str]()
    for grad in (False, True):
        with suppress(SideError):
            request = Request(example=pair.example, grad=grad, backward=grad, trace=True)
            events += pair.candidate.run(request).events
    return any("c10d" in event for event in events)
