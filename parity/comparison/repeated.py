"""Asks whether part of the candidate's error repeats, in as few runs as will settle it."""

import math
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import cached_property

from torch import Tensor

from parity.comparison.dither import has_float_data, parameters
from parity.comparison.errors import (
    ErrorForm,
    dithered_request,
    float_keys,
    run_candidate,
    run_oracle,
)
from parity.comparison.reruns import with_stored_rounding
from parity.comparison.rows import Comparison
from parity.core.errors import SideError
from parity.judge.dtypes import rounding_unit
from parity.judge.repeatable import Draws, ask_repeatable, ask_same_row, error_sketch, row_norms
from parity.judge.rule import is_zero_gradient
from parity.judge.sample import ErrorAndLimit
from parity.judge.statistics import identical
from parity.judge.thresholds import (
    CLEARLY_SOUND,
    CLEARLY_WRONG,
    DERIVED_WEIGHT_UNITS,
    NOT_TINY,
    REPEAT_STAGES,
)
from parity.report.tensors import TensorRow
from parity.sides.request import Perturbation
from parity.sides.result import Key, Result
from parity.sides.torch.arithmetic.tf32 import LIKE_TF32

_CONSTANT_DRAWS = 3


def repeatable_rows(
    comparison: Comparison, changeable: Callable[[], Collection[str]]
) -> list[TensorRow]:
    """A row for each tensor that needed more runs. `changeable` names the weights that may move."""
    if not comparison.reference.runner.abilities.new_inputs:
        return []
    modes = [True, False] if comparison.has_no_grad_path else [comparison.candidate.grad]
    return [row for grad in modes for row in _Repeats(comparison, grad, changeable).rows()]


class _Repeats:
    def __init__(
        self, comparison: Comparison, grad: bool, changeable: Callable[[], Collection[str]]
    ) -> None:
        self._comparison, self._grad, self._changeable = comparison, grad, changeable
        self._forms: dict[Key, ErrorForm] = {}
        self._draws: dict[Key, Draws] = {}

    def rows(self) -> Iterator[TensorRow]:
        self._start()
        made = 1
        for stage in REPEAT_STAGES:
            for draw in range(made, stage):
                if self._draws and not self._add_draw(draw):
                    return
            made = stage
            for key in list(self._draws):
                if (found := self._settled(key, made)) is not None:
                    del self._draws[key]
                    row = self._comparison.sample(key, self._grad).row(found)
                    only = self._comparison.candidate.grad and not self._grad and found.ratio > 1
                    yield row.model_copy(
                        update={"no_grad": only, "probe": self._comparison.trial.probe}
                    )
                    if found.ratio > 1:
                        return

    def _start(self) -> None:
        """Keep the tensors whose whole error is too large to be let through if it repeats."""
        comparison, grad = self._comparison, self._grad
        reference, candidate = comparison.reference.result(grad), comparison.candidate.result(grad)
        oracle, judged = (
            comparison.reference.oracle(grad),
            {Key(r.kind, r.name) for r in comparison.rows},
        )
        for key in float_keys(reference, candidate, oracle):
            if key in judged and not identical(reference[key], candidate[key]):
                form = self._forms[key] = ErrorForm(comparison, key, grad)
                if form.count:
                    self._draws[key] = Draws(
                        self._size(key), form.count, [], [], self._row_sizes(key)
                    )
                    self._add(key, oracle, reference, candidate)
                    if max(self._ask(key, 0.0).ratio, ask_same_row(self._draws[key]).ratio) <= 1:
                        del self._draws[key], self._forms[key]

    def _size(self, key: Key) -> float:
        """A gradient that is zero in exact arithmetic has the rounding of those beside it."""
        size, comparison = self._forms[key].size, self._comparison
        if not key.is_gradient:
            return size
        scales, dtype = (
            comparison.evidence.scales,
            comparison.reference.oracle(self._grad)[key].dtype,
        )
        return scales.nearby(*key) if is_zero_gradient(size, scales.largest, dtype) else size

    def _row_sizes(self, key: Key) -> Tensor | None:
        exact = self._comparison.reference.oracle(self._grad)[key]
        # A quantiser's error in a row is the same in each run, and may be large.
        if key.kind == "param_grad" or exact.ndim < 2 or self._comparison.evidence.quantised:
            return None
        form, scales = self._forms[key], self._comparison.evidence.scales
        # A gradient that is zero in exact arithmetic is all rounding.
        floor = scales.nearby(*key) * exact.shape[-1] ** 0.5 if key.is_gradient else 0.0
        return row_norms(form.error(2 * exact, exact)).clamp(min=floor)

    def _add(self, key: Key, oracle: Result, reference: Result, candidate: Result) -> None:
        form, draws = self._forms[key], self._draws[key]
        for result, sketches, rows in (
            (reference, draws.reference, draws.reference_rows),
            (candidate, draws.candidate, draws.candidate_rows),
        ):
            error = form.error(result[key], oracle[key])
            sketches.append(error_sketch(error, form.count, by_row=key.kind != "param_grad"))
            rows += [] if draws.row_sizes is None else [row_norms(error)]

    def _add_draw(self, draw: int) -> bool:
        comparison = self._comparison
        has_data = has_float_data(comparison.trial.example)
        # Moving weights too costs more, and unsettles the rounding of what is computed from them.
        wanted = not has_data or (
            draw > 1 and not comparison.candidate.runner.implementation.costly
        )
        weights = parameters(comparison.reference.runner, self._changeable()) if wanted else {}
        if not has_data and not weights:
            return False
        request = dithered_request(comparison, self._grad, draw, weights)
        if not any(key.is_gradient for key in self._draws):
            request = replace(request, backward=False)
        try:
            oracle, reference = (
                run_oracle(comparison, request),
                comparison.reference.runner.run(request),
            )
            candidate = run_candidate(comparison, request)
        except SideError:
            return False
        alike = float_keys(comparison.reference.result(self._grad), oracle, reference, candidate)
        self._draws = {key: draws for key, draws in self._draws.items() if key in alike}
        for key in self._draws:
            self._add(key, oracle, reference, candidate)
        return True

    def _ask(self, key: Key, stored: float, *, chance: bool = True) -> ErrorAndLimit:
        reference = self._comparison.reference
        dtype = max(
            reference.runner.dtype, reference.result(self._grad)[key].dtype, key=rounding_unit
        )
        dtype = LIKE_TF32 if reference.runner.emulates_tf32 else dtype
        if lost := self._comparison.evidence.quantisation(
            key, self._grad, in_full=len(self._draws[key].candidate) > 1
        ):
            stored = math.hypot(stored, lost.rms)
        return ask_repeatable(self._draws[key], stored, dtype, allow_for_chance=chance)

    def _settled(self, key: Key, made: int) -> ErrorAndLimit | None:
        if (same_row := ask_same_row(self._draws[key])).ratio > 1:
            return same_row if made == REPEAT_STAGES[-1] else None
        if (found := self._ask(key, 0.0, chance=False)).ratio <= CLEARLY_SOUND:
            return found
        stored = self._stored_rounding.get(key, 0.0)
        if (found := self._ask(key, stored, chance=False)).ratio <= CLEARLY_SOUND:
            return found
        found = self._ask(key, stored)
        wrong = made > 2 and found.ratio > CLEARLY_WRONG and self._forms[key].count >= NOT_TINY
        return found if wrong or made == REPEAT_STAGES[-1] else None

    @cached_property
    def _stored_rounding(self) -> dict[Key, float]:
        """The effect of rounding the reference's constants and tables, and those of its weights
        that the candidate holds in another form."""
        runs, effect = self._comparison.reference, dict[Key, float]()
        if runs.runner.dtype.itemsize > 2 or runs.oracle_dtype is None:
            return effect
        paired = self._comparison.candidate.runner.weight_map.by_source
        unpaired = [name for name in runs.runner.weights if name not in paired]
        # Only a run with gradients can tell a table from an activation.
        oracle, request = runs.oracle(self._grad), runs.request(self._grad, runs.oracle_dtype)
        for draw in range(_CONSTANT_DRAWS):
            rounded = replace(request, grad=True, perturbation=Perturbation("constants", draw))
            with suppress(SideError):
                moved = (
                    with_stored_rounding(runs.runner, rounded, unpaired, DERIVED_WEIGHT_UNITS)
                    or oracle
                )
                for key in self._draws.keys() & float_keys(oracle, moved):
                    form = self._forms[key]
                    error = form.error(moved[key], oracle[key])
                    effect[key] = max(effect.get(key, 0.0), float(error.norm()) / form.count**0.5)
        return effect
