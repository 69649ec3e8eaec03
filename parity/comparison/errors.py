"""Errors against the oracle, all in one form: padding left out, and outliers scaled down."""

from dataclasses import replace

from torch import Tensor

from parity.comparison.dither import Dither
from parity.comparison.reruns import compared_part
from parity.comparison.rows import Comparison
from parity.judge.dtypes import rounding_unit
from parity.judge.outliers import outlier_scale
from parity.judge.repeatable import error_of
from parity.judge.statistics import measure
from parity.judge.thresholds import DITHER_UNITS, LEAST_DITHER
from parity.sides.inputs import upstream_gradient
from parity.sides.request import Request, Weights
from parity.sides.result import Key, Result


class ErrorForm:
    """How one tensor's errors are weighted, which is settled by the oracle on the trial itself."""

    def __init__(self, comparison: Comparison, key: Key, grad: bool) -> None:
        reference, oracle = (
            comparison.reference.result(grad)[key],
            comparison.reference.oracle(grad)[key],
        )
        self._keep = compared_part(
            comparison.trial.example, key, reference.to(oracle.device), oracle
        )
        measured = measure(oracle, keep=self._keep, locate=False)
        self._scale = (
            None if key.kind == "param_grad" else outlier_scale(oracle, self._keep, measured)
        )
        if self._scale is not None:
            measured = measure(oracle * self._scale, keep=self._keep, locate=False)
        self.count, self.size = measured.count, measured.size.rms

    def error(self, values: Tensor, oracle: Tensor) -> Tensor:
        return error_of(values, oracle, self._keep, self._scale)


def float_keys(*results: Result) -> list[Key]:
    """The outputs and gradients that are floating point, and of one shape, in all of these."""

    def is_alike(key: Key, first: Tensor) -> bool:
        others = (result.tensors.get(key) for result in results)
        return all(
            t is not None and t.shape == first.shape and t.is_floating_point() for t in others
        )

    return [
        key
        for key, first in results[0].tensors.items()
        if (key.kind == "output" or key.is_gradient) and first is not None and first.numel()
        if is_alike(key, first)
    ]


def dithered_request(comparison: Comparison, grad: bool, draw: int, weights: Weights) -> Request:
    """The reference's request, with its inputs, upstream gradients and these weights moved."""
    runs = comparison.reference
    runner, request = runs.runner, runs.request(grad)
    step = max(DITHER_UNITS * rounding_unit(runner.dtype), LEAST_DITHER)
    dither = Dither(step, runner.seed, "repeat", draw, together=True)
    upstream = {
        name: dither.tensor(
            name, upstream_gradient(name, t, request.example, runner.seed, runner.dtype)
        )
        for name, t in runs.result(grad).outputs.items()
        if request.backward and t.is_floating_point()
    }
    request = dither.request(request, weights)
    return replace(request, example=replace(request.example, upstream=upstream))


def run_oracle(comparison: Comparison, request: Request) -> Result:
    return comparison.reference.runner.run(
        replace(request, dtype=comparison.reference.oracle_dtype)
    )


def run_candidate(comparison: Comparison, request: Request) -> Result:
    runs = comparison.candidate
    return runs.runner.run(replace(request, call=runs.request(request.grad).call))
