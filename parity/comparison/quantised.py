"""How much error a sound quantiser causes: the yardstick for a candidate that quantises.

The oracle is run with the named tensors put through a textbook quantiser. Further runs give that
quantiser's errors random signs, as another sound one's would have.
"""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import replace
from fnmatch import fnmatchcase
from statistics import fmean, pstdev
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.quantisers import quantised
from parity.comparison.reruns import error_against
from parity.comparison.runs import ReferenceRuns
from parity.judge.dtypes import rounding_unit
from parity.judge.statistics import Distance
from parity.judge.thresholds import (
    DERIVED_WEIGHT_UNITS,
    QUANTISER_MULTIPLES,
    QUANTISER_SIGMAS,
)
from parity.sides.devices import generator
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.result import Key
from parity.sides.runner import Runner
from parity.sides.torch.calls import MAIN, Invocation, intercepted
from parity.sides.torch.compilers import outside_modes
from parity.sides.torch.weights.formats import stated_formats
from parity.sides.torch.weights.mapping import weights_of
from parity.spec.contract import Quantisation

#: By name. None for a weight that the reference holds dequantised, and so only rounded.
Formats = Mapping[str, Quantisation | None]
_INPUT = "input"
# The first draws are the two usual scales as they are, each with its own bias.
_UNSIGNED = 2


def quantisable(reference: Runner, example: Example) -> dict[str, int]:
    """The arguments, weights and layers' inputs, each with its number of axes."""
    tensors = {**weights_of(reference.plain), **example.tensors()}
    layers = (name for name, _ in reference.plain.named_modules() if f"{name}.weight" in tensors)
    inputs = {f"{name}.{_INPUT}": tensors[f"{name}.weight"].ndim for name in layers}
    return inputs | {name: t.ndim for name, t in tensors.items() if t.is_floating_point()}


def formats_of(reference: Runner, candidate: Runner, example: Example) -> Formats:
    stated = candidate.call(stated_formats) if candidate.abilities.parts else {}
    found = {name: Quantisation(**how) if how else None for name, how in stated.items()}
    for pattern, how in candidate.contract.quantizes.items():
        for name, axes in quantisable(reference, example).items():
            # A wildcard does not reach the vectors of norms and biases, which nobody quantises.
            if name == pattern or (axes > 1 and fnmatchcase(name, pattern)):
                found[name] = how
    return found if reference.abilities.modules else {}


def formats_within(formats: Formats, module: str, example: Example) -> dict[str, Quantisation]:
    """Under the names that they have when that module is called alone, on `example`."""
    own = {
        name.removeprefix(f"{module}."): how
        for name, how in formats.items()
        if how and name.startswith(f"{module}.")
    }
    return {example.data[0] if name == _INPUT else name: how for name, how in own.items()}


def _quantising(runs: ReferenceRuns, request: Request, formats: Formats, draw: int) -> Request:
    side, every_name = runs.runner, weights_of(runs.runner.plain)

    @outside_modes
    def error_of(name: str, tensor: Tensor) -> Tensor:
        values = tensor.detach().to(torch.promote_types(tensor.dtype, torch.float32))
        if how := formats[name]:
            rows = values.flatten(1) if name in every_name and values.ndim == 4 else values
            error = (quantised(rows, how, half_step=draw > 0) - rows).view_as(values)
        else:
            error = values * DERIVED_WEIGHT_UNITS * rounding_unit(side.dtype)
        source = generator(side.seed, "quantiser", name, draw)
        signs = torch.randint(2, error.shape, generator=source, device="cpu") * 2 - 1
        return error * signs.to(error) if draw >= _UNSIGNED or not how else error

    def moved(name: str, tensor: Tensor) -> Tensor:
        return tensor.add(error_of(name, tensor).to(request.dtype or tensor.dtype))

    def around(invocation: Invocation) -> Any:
        name = f"{invocation.call.name}.{_INPUT}".lstrip(".")
        return invocation.with_inputs(lambda key, t: moved(name, t) if key == MAIN else t).run()

    first_names = {id(tensor): name for name, tensor in side.weights.items()}
    weights, inputs = dict(request.weights), request.example.tensors()
    for name in formats.keys() & every_name.keys():
        first = first_names[id(every_name[name])]
        weights[first] = moved(name, request.weights.get(first, every_name[name]).detach())
    layers = [n.rpartition(".")[0] for n in formats if n not in every_name and n not in inputs]

    def call(module: nn.Module, example: Example) -> Any:
        modules = dict(module.named_modules())
        with intercepted({name: modules[name] for name in layers}, around):
            return request.call(module, example)

    values = {name: moved(name, inputs[name]) for name in formats if name in inputs}
    example = request.example.with_values(values)
    return replace(request, example=example, weights=weights, call=call, fresh=True)


def _limit(errors: list[Distance], count: int) -> Distance:
    if len(errors) == 1:  # Further draws could only raise this.
        multiples, error = QUANTISER_MULTIPLES, errors[0]
        return Distance(
            multiples.rms * error.rms, multiples.largest * error.largest, 2 * abs(error.slope)
        )
    drawn, usual = errors[_UNSIGNED:], errors[0] | errors[1]
    sizes, slopes = [each.rms for each in drawn], [each.slope for each in drawn]
    size = math.sqrt(fmean(each**2 for each in sizes))
    # The RMS of `count` independent values varies by this much at the least.
    scatter = max(pstdev(sizes), size / math.sqrt(2 * count))
    return Distance(
        QUANTISER_MULTIPLES.rms * max(size, usual.rms) + QUANTISER_SIGMAS * scatter,
        QUANTISER_MULTIPLES.largest * max(each.largest for each in errors),
        2 * max(usual.slope, abs(fmean(slopes))) + QUANTISER_SIGMAS * pstdev(slopes),
    )


def quantisation_limits(
    runs: ReferenceRuns, grad: bool, formats: Formats, draws: int
) -> dict[Key, Distance]:
    """For each tensor that quantisation moves, the most error that it explains."""
    oracle, request = runs.oracle(grad), runs.request(grad, runs.oracle_dtype)
    errors: dict[Key, list[Distance]] = defaultdict(list)
    for draw in range(draws):
        result = runs.runner.run(_quantising(runs, request, formats, draw))
        for key, values in result.tensors.items():
            if values is not None and (exact := oracle.tensors.get(key)) is not None:
                raw = key.kind == "param_grad"
                errors[key].append(error_against(request.example, key, values, exact, outliers=raw))
    return {
        key: _limit(found, oracle[key].numel())
        for key, found in errors.items()
        if len(found) == draws and any(each.rms for each in found)
    }
