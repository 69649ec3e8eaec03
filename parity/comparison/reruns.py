"""Runs on slightly changed values, which show how much of a difference rounding explains."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.dither import Dither, parameters
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.outliers import without_outliers
from parity.judge.special import ordinary
from parity.judge.statistics import Distance, measure
from parity.judge.thresholds import ONE_ROUNDING
from parity.sides.devices import generator, move_in_place
from parity.sides.example import Example, real_part
from parity.sides.request import Perturbation, Request
from parity.sides.result import Key, NoiseEstimate, Result
from parity.sides.runner import Runner
from parity.sides.torch.arithmetic.constants import is_exact


def add_noise_rerun(
    noise: NoiseEstimate,
    runner: Runner,
    request: Request,
    oracle: Result,
    wide_dtype: torch.dtype | None,
    deciding: Collection[str],
) -> None:
    """Repeat `request` as another sound implementation might run it. That may round an input or
    a weight once more, order its sums otherwise, and flip a near tie. `deciding` are the
    tensors from which the reference ranks in float32."""
    noise.remaining -= 1
    dither = Dither(ONE_ROUNDING * rounding_unit(runner.dtype), runner.seed, noise.remaining)
    given, request = request, dither.request(request, parameters(runner), kept=deciding)
    perturbation = Perturbation("rounding, ranks kept" if deciding else "rounding", noise.remaining)
    try:
        rerun = runner.run(replace(request, perturbation=perturbation, fresh=True))
        results = list(rerun.tensors.items())
        if any(t is not None and not t.is_floating_point() for _, t in results):
            # The reference may have rounded its way out of what is a tie in exact numbers.
            flipping = Perturbation("choices", noise.remaining, torch.float32)
            wide = runner.run(replace(given, dtype=wide_dtype, perturbation=flipping)).tensors
            results += [
                (k, t) for k, t in wide.items() if t is not None and not t.is_floating_point()
            ]
    except SideError:
        return
    for key, values in results:
        exact = oracle.tensors.get(key)
        if values is None or exact is None or values.shape != exact.shape:
            continue
        if values.is_floating_point():
            error = error_against(
                request.example, key, values, exact, outliers=key.kind == "param_grad"
            )
            noise.errors[key] = noise.errors.get(key, Distance()) | error
        else:
            changed = values != exact.to(values.device)
            noise.unstable[key] = changed | noise.unstable.get(key, changed)


def float32_noise(runner: Runner, request: Request, oracle: Result) -> dict[Key, Distance]:
    """The worst error of a `request` that is widened to float32, with its sums in other orders.
    That of a long sum of like terms repeats, so moving the inputs does not show it."""
    errors: dict[Key, Distance] = {}
    for draw in range(2):
        perturbation = Perturbation("rounding", draw, torch.float32)
        with suppress(SideError):
            for key, t in runner.run(replace(request, perturbation=perturbation)).tensors.items():
                if t is not None and (exact := oracle.tensors.get(key)) is not None:
                    errors[key] = errors.get(key, Distance()) | error_against(
                        request.example, key, t, exact
                    )
    return errors


def with_stored_rounding(
    runner: Runner, request: Request, names: Collection[str], units: float
) -> Result | None:
    """A widened `request` with the named tensors off by so many rounding units. Only those count
    that were rounded to the job's 16 bits."""
    if runner.abilities.remote_modules:
        return runner.call(with_stored_rounding, request, names, units)
    if not runner.abilities.modules:
        return None
    # Nothing is written in place below, so a streamed model may share its weights.
    instance = runner.instance(
        request.dtype, request.weights, fresh=True, writable=not runner.is_streamed, streamed=True
    )
    stored = [instance.tensors[name] for name in names if name in instance.tensors]
    rounded = [t for t in stored if torch.equal(t, t.to(runner.dtype).to(t.dtype))]
    for number, tensor in enumerate(rounded):
        move_in_place(tensor, tensor.detach().to(instance.device, request.dtype))
        source = generator(runner.seed, "stored", request.perturbation, number)
        signs = torch.randint(2, tensor.shape, generator=source, dtype=torch.int8, device="cpu")
        factor = 1 + (2 * signs - 1).to(tensor) * units * rounding_unit(runner.dtype)
        tensor.data = tensor.detach().where(is_exact(tensor), tensor.detach() * factor)
    constants = request.perturbation and request.perturbation.kind == "constants"
    return instance.run(request) if rounded or constants else None


def stored_rounding(
    runner: Runner, request: Request, base: Result, names: Collection[str], draw: int
) -> dict[Key, Distance]:
    """How far `base`, the result of a widened `request`, moves when the named tensors are rounded
    once more, near ties included."""
    flipping = replace(request, perturbation=Perturbation("choices", draw))
    rerun = with_stored_rounding(runner, flipping, names, ONE_ROUNDING) or Result()
    return {
        key: error_against(request.example, key, after, before)
        for key, after in rerun.tensors.items()
        if after is not None and (before := base.tensors.get(key)) is not None
    }


def with_bfloat16_casts(runner: Runner, request: Request) -> Result | None:
    """A widened `request` in which only the casts to bfloat16 round. None if the run in the job's
    dtype makes no such cast: a kernel's wrapper often casts only what is not in 16 bits yet."""
    request = replace(request, keep_bfloat16=True)
    with suppress(SideError):
        if runner.run(replace(request, dtype=None, fresh=True)).in_bfloat16:
            return runner.run(request)
    return None


def compared_part(example: Example, key: Key, values: Tensor, oracle: Tensor) -> Tensor | None:
    """Where a tensor is neither padding, nor mask fill, nor infinite; None for everywhere."""
    real = real_part(example, key.name, values) if key.kind == "output" else None
    return ordinary(values, oracle, real, output=key.kind == "output")


def error_against(
    example: Example, key: Key, values: Tensor, oracle: Tensor, *, outliers: bool = True
) -> Distance:
    if not values.is_floating_point() or values.shape != oracle.shape or not values.numel():
        return Distance()
    oracle = (oracle.float() if values.is_mps else oracle).to(values.device)
    keep = compared_part(example, key, values, oracle)
    measured = measure(oracle, values, keep=keep, locate=False)
    return (measured if outliers else without_outliers(measured, oracle, values, keep=keep)).between
