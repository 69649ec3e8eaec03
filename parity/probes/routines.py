"""What callers do around a call, such as accumulating gradients, and what that does to it."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.runs import Runs
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import measure, ratio
from parity.judge.thresholds import TWO_CALLS_SHARE, TWO_CALLS_UNITS
from parity.probes.integers import integers
from parity.probes.values import other_values
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.torch.copying import holds_a_graph


def trains_weights(pair: Pair) -> bool:
    runs = pair.original.candidate
    return runs.backward and any(key.kind == "param_grad" for key in runs.result(True).gradients)


#: One call of the side, on the inputs that it is given.
Call = Callable[[Example], Any]


@dataclass(frozen=True)
class Routine:
    """Something that callers do around a call, and that must leave its results as they were."""

    label: str
    run: Callable[[nn.Module, Call, Example], Any]
    #: What is wrong if an output changes, and if a gradient does. Each takes the tensor's name.
    of_output: str
    of_gradient: str


def _copy(example: Example, like: Example) -> Example:
    device = next((tensor.device for tensor in like.tensors().values()), torch.device("cpu"))
    return private_inputs(example.to(device), grad=torch.is_grad_enabled())[0]


def _then_another(other: Example, module: nn.Module, call: Call, inputs: Example) -> Any:
    result = call(inputs)
    call(_copy(other, inputs))
    return result


def _refilled(other: Example, module: nn.Module, call: Call, inputs: Example) -> Any:
    held = _copy(other, inputs)
    call(held)
    for tensor, new in zip(held.tensors().values(), inputs.tensors().values(), strict=True):
        if not tensor.requires_grad:
            tensor.copy_(new)
    kept = {name: tensor for name, tensor in held.tensors().items() if not tensor.requires_grad}
    return call(inputs.map(lambda name, tensor: kept.get(name, tensor)))


def _backward_of_zeros(result: Any, wanted: list[Tensor]) -> None:
    live = [tensor for tensor in tree.tensors(result).values() if tensor.requires_grad]
    zeros = [torch.zeros_like(tensor) for tensor in live]
    torch.autograd.backward(live, zeros, retain_graph=True, inputs=wanted)


def trained_weights(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module.parameters() if weight.requires_grad]


def _accumulated(module: nn.Module, call: Call, inputs: Example) -> Any:
    _backward_of_zeros(call(_copy(inputs, inputs)), trained_weights(module))
    return call(inputs)


def _retained(module: nn.Module, call: Call, inputs: Example) -> Any:
    tracked = [tensor for tensor in inputs.tensors().values() if tensor.requires_grad]
    _backward_of_zeros(result := call(inputs), [*trained_weights(module), *tracked])
    return result


def routines(pair: Pair) -> Iterator[Routine]:
    other = other_values(pair.example, pair.seed)
    # A captured graph has one place for its result, and its callers know that.
    if not (pair.candidate.abilities.modules and holds_a_graph(pair.candidate.instance().module)):
        yield Routine(
            "another call before the result is used",
            partial(_then_another, other),
            "a later call overwrites the {} that it returned",
            "a call between forward and backward changes the gradient of {}",
        )
    with suppress(NotApplicable, SideError):
        changes = [each for each in integers(pair) if each.aspects and not pair.known_model]
        for change in changes[:1]:
            stale = "it goes by a tensor's earlier integers: {} changes if that is refilled"
            before = change.apply(Trial(example=pair.example)).example
            yield Routine("integers refilled in place", partial(_refilled, before), stale, stale)
    if not pair.original.candidate.backward:
        return
    if trains_weights(pair):
        adds = "{} is wrong when gradients are accumulated over two passes"
        yield Routine("gradients accumulated", _accumulated, adds, f"the gradient of {adds}")
    # Many kernels write over what they saved, which few callers would ever notice.
    if pair.plan.effort == "thorough" and not pair.candidate.contract.overwrites:
        twice = "{} is wrong in a second backward pass through one graph"
        yield Routine("backward twice", _retained, twice, f"the gradient of {twice}")


def disturbance(runs: Runs, routine: Routine) -> tuple[float, str]:
    """How much the routine changes a side's results, in multiples of the limit; and what."""
    request = runs.request(runs.grad)

    def within(module: nn.Module, inputs: Example) -> Any:
        return routine.run(module, partial(request.call, module), inputs)

    alone = runs.result(runs.grad).tensors
    followed = runs.runner.run(replace(request, call=within)).tensors
    share, worst = (
        max(TWO_CALLS_UNITS * rounding_unit(runs.runner.dtype), TWO_CALLS_SHARE),
        (0.0, ""),
    )
    sizes = [float(t.float().norm()) for k, t in alone.items() if k.is_gradient and t is not None]
    for key, first in alone.items():
        second = followed.get(key)
        if first is None or second is None or not first.is_floating_point() or not first.numel():
            continue
        # A gradient that is zero in exact arithmetic is all rounding.
        negligible = key.is_gradient and float(first.float().norm()) < share * max(sizes)
        if (key.kind == "output" or key.is_gradient) and not negligible:
            measured = measure(first, second, keep=first.isfinite(), locate=False)
            excess = ratio(measured.between.rms, share * measured.size.rms)
            if excess > 1 and key.kind == "output":
                return excess, routine.of_output.format(key.name)
            worst = max(worst, (excess, routine.of_gradient.format(key.name)))
    return worst
