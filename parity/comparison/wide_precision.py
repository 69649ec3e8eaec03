"""Finds the precision that the candidate's widened run really had.

A kernel may take float64 and round inside, or use TF32 when it is given float32, and no torch mode
sees into it. So the inputs are moved by less than a rounding: the error of a fault stays as it was,
and that of rounding changes.
"""

from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.dither import Dither, has_float_data, shared_parameters
from parity.comparison.reruns import compared_part
from parity.comparison.runs import ReferenceRuns, Runs
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.evidence import WideReruns
from parity.judge.statistics import Distance, distance
from parity.judge.thresholds import FEWEST_WIDE_RERUNS, MANY_ELEMENTS, MOST_WIDE_RERUNS
from parity.sides.result import Key


class WidePrecision:
    def __init__(
        self, reference: ReferenceRuns, candidate: Runs, grad: bool, dtype: torch.dtype
    ) -> None:
        self._reference, self._candidate, self._grad, self._dtype = (
            reference,
            candidate,
            grad,
            dtype,
        )
        self._made = 0
        self._first: dict[Key, Tensor] = {}
        self.found: dict[Key, WideReruns] = {}

    def is_complete(self, elements: int) -> bool:
        return self._made >= (FEWEST_WIDE_RERUNS if elements >= MANY_ELEMENTS else MOST_WIDE_RERUNS)

    def add_rerun(self) -> None:
        self._made += 1
        try:
            errors = self._errors()
        except SideError:
            return
        for key, error in errors.items():
            if (first := self._first.setdefault(key, error)) is not error:
                zero = torch.zeros_like(error)
                before = self.found.get(key) or WideReruns(
                    error=distance(first, zero), noise=Distance()
                )
                least = min(before.error, distance(error, zero), key=lambda each: each.rms)
                self.found[key] = WideReruns(
                    error=least, noise=before.noise | distance(error, first)
                )

    def _errors(self) -> dict[Key, Tensor]:
        reference, candidate = self._reference, self._candidate
        runner, example = reference.runner, reference.trial.example
        dither = Dither(rounding_unit(runner.dtype) / 2, runner.seed, "wide", self._made, wide=True)
        weights = {} if has_float_data(example) else shared_parameters(runner, candidate.runner)
        request = dither.request(reference.request(self._grad, reference.oracle_dtype), weights)
        oracle = runner.run(request).tensors
        call = candidate.request(self._grad).call
        wide = candidate.runner.run(replace(request, dtype=self._dtype, call=call)).tensors
        errors: dict[Key, Tensor] = {}
        for key, exact in oracle.items():
            values = wide.get(key)
            if exact is None or values is None or values.shape != exact.shape:
                continue
            if exact.is_floating_point() and exact.numel():
                # The oracle alone says what is compared, so a NaN in the candidate is not hidden.
                keep, error = (
                    compared_part(example, key, exact, exact),
                    (values.to(exact) - exact).float(),
                )
                error = error if keep is None else error.where(keep, 0)
                errors |= {key: error} if error.isfinite().all() else {}
        return errors
