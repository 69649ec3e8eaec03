"""Runs on slightly changed values, which show how much of a difference rounding explains."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.special import ordinary
from parity.judge.statistics import Gap, gap
from parity.runners.devices import generator
from parity.runners.example import Example, real_part
from parity.runners.request import Request
from parity.runners.result import Key, NoiseEstimate, Result
from parity.runners.runner import Runner

# Reruns of the reference before a near miss counts as a failure.
_RERUNS = 6
# A perturbation moves each value by two rounding units, and rounding by a quarter of that (RMS).
_ROUNDING_PER_PERTURBATION = 0.25
# Far above float64 rounding, and far below anything that a fault could depend on.
_TIE_BREAK = 1e-10


def estimate_noise(
    runner: Runner, request: Request, oracle: Result, oracle_dtype: torch.dtype | None
) -> NoiseEstimate:
    """Repeat `request` with each weight and input moved to a neighbouring number."""
    noise, example = NoiseEstimate(), request.example
    for draw in range(_RERUNS):
        perturbed = _perturbed(runner, request, draw)
        try:
            rerun = new_oracle = runner.run(perturbed)
            if oracle_dtype not in (None, request.dtype or runner.dtype):
                new_oracle = runner.run(replace(perturbed, dtype=oracle_dtype))
        except SideError:
            continue
        for key, values in rerun.tensors.items():
            after, before = new_oracle.tensors.get(key), oracle.tensors.get(key)
            if values is None or after is None or before is None or values.shape != before.shape:
                continue
            if values.is_floating_point():
                # A sound candidate may round an input or an intermediate where the reference does
                # not. How far the oracle moved shows what that costs.
                moved = _error(example, key, after, before) * _ROUNDING_PER_PERTURBATION
                error = _error(example, key, values, after) | moved
                noise.errors[key] = noise.errors.get(key, Gap()) | error
            else:
                changed = values != before.to(values.device)
                noise.unstable[key] = changed | noise.unstable.get(key, changed)
    return noise


def _perturbed(runner: Runner, request: Request, draw: int) -> Request:
    def perturb(name: str, tensor: Tensor) -> Tensor:
        tensor = tensor.detach().to(request.dtype)
        signs = _signs(tensor, runner.seed, draw, name)
        moved = tensor + tensor * signs * torch.finfo(tensor.dtype).eps
        return moved.where(moved.isfinite(), tensor)

    def perturb_data(name: str, tensor: Tensor) -> Tensor:
        if name in request.example.data and tensor.is_floating_point():
            return perturb(name, tensor).requires_grad_(tensor.requires_grad)
        return tensor

    weights = {
        name: perturb(name, request.weights.get(name, tensor))
        for name, tensor in runner.weights.items()
        if isinstance(tensor, nn.Parameter) and runner.abilities.new_weights
    }
    example = request.example.map(perturb_data)
    return replace(request, example=example, weights={**request.weights, **weights}, fresh=True)


def stored_rounding(
    runner: Runner, request: Request, base: Result, names: Collection[str]
) -> dict[Key, Gap]:
    """How far `base`, the result of a widened `request`, moves when the named tensors move by one
    more rounding. Only those count that were rounded to the job's 16 bits."""
    effect: dict[Key, Gap] = {}
    for draw in range(3 if runner.abilities.modules else 0):
        instance = runner.instance(request.dtype, request.weights, writable=True)
        stored = [instance.tensors[name] for name in names if name in instance.tensors]
        rounded = [t for t in stored if torch.equal(t, t.to(runner.dtype).to(request.dtype))]
        if not rounded:
            break
        for number, tensor in enumerate(rounded):
            # Whole numbers and powers of two, as in a mask, were not rounded.
            exact = (tensor == tensor.round()) | (tensor.frexp().mantissa.abs() == 0.5)
            factor = 1 + _signs(tensor, runner.seed, draw, number) * rounding_unit(runner.dtype)
            tensor.data = tensor.detach().where(exact, tensor.detach() * factor)
        for key, after in instance.run(request).tensors.items():
            if after is not None and (before := base.tensors.get(key)) is not None:
                effect[key] = effect.get(key, Gap()) | _error(request.example, key, after, before)
    return effect


def without_ties(runner: Runner, request: Request) -> Result | None:
    """`request` on inputs of which no two are equal; None if no input can be moved."""
    example = request.example

    def untie(name: str, tensor: Tensor) -> Tensor:
        if name not in example.data or not tensor.is_floating_point():
            return tensor
        source = generator(runner.seed, "ties", name)
        noise = torch.randn(tensor.shape, generator=source, dtype=torch.float64)
        return tensor.detach().cpu().double() * (1 + _TIE_BREAK * noise)

    with suppress(SideError):
        if any(example.tensors()[name].is_floating_point() for name in example.data):
            return runner.run(replace(request, example=example.map(untie)))
    return None


def with_bfloat16_casts(runner: Runner, request: Request) -> Result | None:
    """A widened `request` in which only the casts to bfloat16 round. None if the run in the job's
    dtype makes no such cast: a kernel's wrapper often casts only what is not in 16 bits yet."""
    request = replace(request, keep_bfloat16=True)
    with suppress(SideError):
        if runner.run(replace(request, dtype=None, fresh=True)).in_bfloat16:
            return runner.run(request)
    return None


def _signs(tensor: Tensor, seed: int, *purpose: object) -> Tensor:
    source = generator(seed, "nudge", *purpose)
    drawn = torch.randint(2, tensor.shape, generator=source, dtype=torch.int8, device="cpu")
    return (2 * drawn - 1).to(tensor)


def _error(example: Example, key: Key, values: Tensor, oracle: Tensor) -> Gap:
    if not values.is_floating_point() or values.shape != oracle.shape or not values.numel():
        return Gap()
    oracle = (oracle.float() if values.is_mps else oracle).to(values.device)
    real = real_part(example, key.name, values) if key.kind == "output" else None
    return gap(values, oracle, ordinary(values, oracle, real, output=key.kind == "output"))
