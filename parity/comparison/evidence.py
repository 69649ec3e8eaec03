"""Collects the evidence for `tolerance: auto`. A costly run is made only if a verdict needs it."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, partial, reduce
from operator import or_
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison import reruns
from parity.comparison.quantised import Formats, formats_of, quantisation_limits
from parity.comparison.runs import ReferenceRuns, Runs
from parity.comparison.wide_precision import WidePrecision
from parity.comparison.without_oracle import UsualRounding, WithoutOracle
from parity.core.errors import SideError, describe
from parity.judge.auto import judge, judge_widened_runs
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.judge.evidence import Bfloat16Casts, Costly, Evidence, Unmeasured
from parity.judge.sample import Sample
from parity.judge.scales import GradientScales
from parity.judge.statistics import Distance, measure
from parity.judge.thresholds import (
    EXACT_RUN_UNITS,
    FLOAT32_RUN_NOISE,
    FLOAT64_RUN_NOISE,
    MISREAD_SHARE,
    QUANTISER_DRAWS,
    REAL_RUN_SHARE,
    STORED_ROUNDING_RERUNS,
)
from parity.report.tensors import TensorRow
from parity.sides.result import Key, Result
from parity.sides.tracing import can_trace


class EvidenceCollector:
    def __init__(
        self,
        reference: ReferenceRuns,
        candidate: Runs,
        as_given: "Callable[[], EvidenceCollector] | None",
    ) -> None:
        """`as_given` gives that of the original inputs, if these are a probe's."""
        self.reference, self.candidate, self._as_given = reference, candidate, as_given
        self.trial, self.dtype = candidate.trial, reference.runner.dtype
        #: With gradients and without, what has been measured. One run serves every tensor.
        self._measured: dict[bool, dict[Costly, Any]] = {True: {}, False: {}}
        self._wide_precision: dict[bool, WidePrecision] = {}
        self._misread: dict[torch.dtype, bool] = {}
        self._lost: dict[bool, tuple[int, dict[Key, Distance]]] = {}
        self._with_casts: dict[bool, Result | None] = {}
        self._usual = UsualRounding(reference)
        #: Whether any tensor has been compared with the oracle.
        self.used_oracle = False

    @cached_property
    def quantised(self) -> Formats:
        """The formats of the reference's arguments and weights that the candidate quantises."""
        if self._as_given:
            return self._as_given().quantised
        return formats_of(self.reference.runner, self.candidate.runner, self.trial.example)

    def quantisation(self, key: Key, grad: bool, *, in_full: bool = False) -> Distance | None:
        """From one run of the textbook quantiser, until it is asked for `in_full`."""
        draws = QUANTISER_DRAWS if in_full else 1
        if self.quantised and self._lost.get(grad, (0, {}))[0] < draws:
            self._lost[grad] = (
                draws,
                quantisation_limits(self.reference, grad, self.quantised, draws),
            )
        return self._lost[grad][1].get(key) if self.quantised else None

    @cached_property
    def logic_refusal(self) -> str | None:
        """Why the logic question cannot be asked in float64, if it cannot."""
        if error := self.reference.oracle_refusal:
            return (
                f"the reference cannot run in float64 ({describe(error)}), so the oracle is the "
                f"reference in {dtype_name(self.reference.oracle_dtype or self.dtype)}"
            )
        if self.quantised:
            return "the candidate quantises"
        if not self.candidate.runner.abilities.float64:
            return "the candidate cannot run in float64"
        try:
            narrow = self.candidate.result(self.candidate.grad, torch.float64).narrow_dtypes
        except SideError as refusal:
            return f"the candidate cannot run in float64 ({describe(refusal)})"
        if half := sorted(set(narrow) - {"float32"}):
            return f"part of the candidate stays in {half[0]} in a float64 run"
        if self._misreads(torch.float64):
            return "the candidate takes float64 and gives other results, as if it misread it"
        return None

    def _misreads(self, dtype: torch.dtype) -> bool:
        """An extension may cast any pointer to `half*`. Then only its widened run is far off."""
        if self._as_given:
            return self._as_given()._misreads(dtype)
        if dtype not in self._misread:
            grad, wide = self.candidate.grad, self.candidate.attempt(self.candidate.grad, dtype)
            runs = (wide.tensors if wide else {}, self.candidate.result(grad).tensors)
            self._misread[dtype] = False
            for key, exact in self.reference.oracle(grad).tensors.items():
                both = [t for each in runs if (t := each.get(key)) is not None]
                if exact is None or not exact.is_floating_point() or not exact.numel():
                    continue
                if len(both) == 2 and all(t.shape == exact.shape for t in both):
                    keep = reruns.compared_part(self.trial.example, key, exact, exact)
                    found = measure(
                        exact, *(t.to(exact.device) for t in both), keep=keep, locate=False
                    )
                    far = not found.gaps[0].rms <= MISREAD_SHARE * found.size.rms
                    self._misread[dtype] |= (
                        far and found.gaps[1].rms < REAL_RUN_SHARE * found.size.rms
                    )
        return self._misread[dtype]

    @cached_property
    def logic_dtype(self) -> torch.dtype | None:
        """What logic is asked in: float64 or, failing that in a 16-bit job, float32."""
        if self.logic_refusal is None:
            return torch.float64
        if self.dtype.itemsize > 2 or self.candidate.runner.implementation.costly or self.quantised:
            return None
        reference = self.reference.attempt(self.candidate.grad, torch.float32)
        candidate = self.candidate.attempt(self.candidate.grad, torch.float32)
        if (
            not (reference and candidate)
            or candidate.narrow_dtypes
            or self._misreads(torch.float32)
        ):
            return None
        return torch.float32

    @cached_property
    def runs_other_code(self) -> bool:
        """Whether the widened candidate takes another path than the real one: uncompiled, say."""
        if (dtype := self.logic_dtype) is None:
            return False
        runs, runner = self.candidate, self.candidate.runner
        real, wide = (runs.result(runs.grad, d) for d in (None, dtype))
        if runner.implementation.costly or (self._as_given and self._as_given().runs_other_code):
            return True
        if (real.operators, real.instructions) == (wide.operators, wide.instructions):
            return False
        # The first of the two runs may have filled a cache, or tuned a kernel.
        with suppress(SideError):
            watched = partial(
                replace,
                instructions=bool(real.instructions or wide.instructions),
                trace=real.operators != wide.operators,
            )
            again = (watched(runs.request(runs.grad, d)) for d in (None, dtype))
            real, wide = map(runner.run, again)
        return (real.operators, real.instructions) != (wide.operators, wide.instructions)

    @cached_property
    def why_logic_is_open(self) -> str | None:
        """None if the code that really runs was seen to compute in a far wider format."""
        if (dtype := self.logic_dtype) is None:
            return self.logic_refusal
        if not can_trace():
            return "this torch lacks the profiler that shows which operators ran"
        if self.runs_other_code:
            return f"in {dtype_name(dtype)} the candidate runs other code than it really does"
        if self._rounds_when_wide(dtype):
            return f"the candidate takes {dtype_name(dtype)}, but rounds inside"
        return None

    def _rounds_when_wide(self, dtype: torch.dtype) -> bool:
        grad, share = (
            self.candidate.grad,
            FLOAT32_RUN_NOISE if self.dtype.itemsize <= 2 else FLOAT64_RUN_NOISE,
        )
        wide, precision = self.candidate.result(grad, dtype).tensors, self._precision_of(grad)
        for key, exact in self.reference.oracle(grad).tensors.items():
            values = wide.get(key)
            if exact is None or values is None or values.shape != exact.shape or not exact.numel():
                continue
            if not exact.is_floating_point():
                continue
            keep = reruns.compared_part(self.trial.example, key, exact, exact)
            measured = measure(exact, values.to(exact.device), keep=keep, locate=False)
            allowed = share * max(
                measured.size.rms, self.scales.nearby(*key) if key.is_gradient else 0
            )
            if measured.between.rms > allowed:
                while not precision.is_complete(exact.numel()):
                    precision.add_rerun()
                allowed += EXACT_RUN_UNITS * rounding_unit(self.dtype) * measured.between.rms
                if key not in precision.found or precision.found[key].noise.rms > allowed:
                    return True
        return False

    def _precision_of(self, grad: bool) -> WidePrecision:
        if grad not in self._wide_precision:
            dtype = self.logic_dtype or torch.float64
            self._wide_precision[grad] = WidePrecision(self.reference, self.candidate, grad, dtype)
        return self._wide_precision[grad]

    @cached_property
    def scales(self) -> GradientScales:
        return GradientScales(self.reference.oracle(self.candidate.grad).tensors)

    @cached_property
    def runs_new_code(self) -> bool:
        """Whether a 16-bit candidate has run Python code here that the original inputs did not."""
        given = self._as_given() if self._as_given else self
        ran, before = (each.candidate.result(each.candidate.grad) for each in (self, given))
        return not set(ran.instructions) <= set(before.instructions)

    @cached_property
    def _without_oracle(self) -> WithoutOracle | None:
        if self._as_given is None:
            return None
        given, trial = self._as_given(), self.trial
        ordinary = trial.gross and trial.precision and trial.finite
        if self.dtype.itemsize <= 2 and (self.runs_new_code or not ordinary):
            return None
        return WithoutOracle(self.reference, given._usual, gross=trial.gross)

    def judge(self, sample: Sample, grad: bool, scale: float = 1.0) -> TensorRow:
        """The verdict on `sample`, in which the candidate's values are `scale` times its own."""
        if self._without_oracle and (row := self._without_oracle.passing_row(sample)):
            return row
        self.used_oracle = True
        if self.trial.finite:
            return self._judge(judge, sample, grad, scale)
        widened = self._judge(judge_widened_runs, sample, grad, scale)
        if widened.ratio > 1 or not self.runs_other_code:
            return widened
        real = self._judge(judge, sample, grad, scale)
        return real if real.ratio > widened.ratio and real.question != "finite" else widened

    def _judge(
        self, ask: Callable[[Sample, Evidence], TensorRow], sample: Sample, grad: bool, scale: float
    ) -> TensorRow:
        while True:
            try:
                return ask(sample, self.evidence(sample, grad, scale))
            except Unmeasured as needed:
                self._measure(needed.name, grad)

    def _measure(self, name: Costly, grad: bool) -> None:
        if name == "noise":
            self.reference.add_noise_rerun(grad)
        elif name == "quantisation":
            self._measured[grad][name] = True
        elif name == "noise32":
            runs = self.reference
            self._measured[grad][name] = reruns.float32_noise(
                runs.runner, runs.request(grad, torch.float32), runs.oracle(grad)
            )
        elif name == "wide_reruns":
            self._precision_of(grad).add_rerun()
        elif name == "stored_rounding":
            made = self._measured[grad].setdefault(name, [])
            made.append(self._stored_rounding(grad, len(made)))
        else:
            side = self.reference if name == "reference32" else self.candidate
            self._measured[grad][name] = side.attempt(grad, torch.float32)

    def evidence(self, sample: Sample, grad: bool, scale: float = 1.0) -> Evidence:
        """What has been measured so far of one tensor."""
        key, measured = Key(sample.kind, sample.name), self._measured[grad]

        def of(result: Result | None, factor: float = 1.0) -> Tensor | None:
            if result is None or key not in result.tensors:
                return None
            if (tensor := result.tensors[key]) is None:
                return torch.zeros_like(sample.reference, dtype=torch.float64)
            if tensor.shape != sample.reference.shape:
                return None
            return (tensor if factor == 1 else tensor * factor).to(sample.reference.device)

        oracle, noise = of(self.reference.oracle(grad)), self.reference.noise(grad)
        wide = self.candidate.attempt(grad, self.logic_dtype) if self.logic_dtype else None
        # A fault planted in the real run is not in a widened run of other code.
        wide_scale = 1.0 if scale == 1 or self.runs_other_code else scale
        precision = self._precision_of(grad)
        wide_reruns = precision.found.get(key)
        if wide_reruns and wide_scale != 1:
            wide_reruns = replace(wide_reruns, error=Distance(math.inf, math.inf))
        # A fault planted in a run that is known to have had float64 needs no reruns.
        known_exact = wide_scale != 1 and not (self.logic_refusal or self.why_logic_is_open)
        slow, stored = self.reference.runner.is_large, measured.get("stored_rounding", [])
        done: dict[Costly, bool] = {
            "reference32": "reference32" in measured,
            "candidate32": "candidate32" in measured,
            "stored_rounding": len(stored) == STORED_ROUNDING_RERUNS,
            "noise32": "noise32" in measured or self.logic_dtype != torch.float32,
            "quantisation": "quantisation" in measured or not self.quantised,
            "noise": not noise.remaining,
            "wide_reruns": known_exact or precision.is_complete(sample.reference.numel()),
        }
        return Evidence(
            oracle=sample.reference if oracle is None else oracle,
            dtype=self.dtype,
            wide=None if oracle is None else of(wide, wide_scale),
            bfloat16_casts=self._bfloat16_casts(key, grad),
            quantisation=self.quantisation(key, grad, in_full=done["quantisation"]),
            largest_gradient=self.scales.largest if sample.is_gradient else 0.0,
            nearby_gradient=self.scales.nearby(*key) if sample.is_gradient else 0.0,
            # A planted fault is sure to be caught where logic catches it, whatever the noise.
            precision=self.trial.precision and not (known_exact and slow),
            wide_is_other_code=not self.trial.precision and self.runs_other_code,
            slow_reruns=slow,
            unmeasured=frozenset(name for name, is_done in done.items() if not is_done),
            reference32=of(measured.get("reference32")),
            candidate32=of(measured.get("candidate32"), wide_scale),
            noise=noise.errors.get(key, Distance()),
            noise32=measured.get("noise32", {}).get(key, Distance()),
            unstable=noise.unstable.get(key),
            stored_rounding=reduce(
                or_,
                (sum((e.get(key, Distance()) for e in draw), Distance()) for draw in stored),
                Distance(),
            ),
            wide_reruns=wide_reruns,
        )

    def _bfloat16_casts(self, key: Key, grad: bool) -> Bfloat16Casts | None:
        dtype = self.logic_dtype if self.dtype == torch.float16 and self.trial.precision else None
        wide = self.candidate.attempt(grad, dtype) if dtype else None
        if wide is None or not wide.in_bfloat16 or self.reference.oracle(grad).in_bfloat16:
            return None
        if grad not in self._with_casts:
            request = self.candidate.request(grad, dtype)
            self._with_casts[grad] = reruns.with_bfloat16_casts(self.candidate.runner, request)
        with_casts = self._with_casts[grad]
        unrounded, rounded = (
            wide.tensors.get(key),
            with_casts.tensors.get(key) if with_casts else None,
        )
        if unrounded is None or rounded is None or unrounded.shape != rounded.shape:
            return None
        return Bfloat16Casts(
            "tables" if wide.in_bfloat16 == ["tables"] else "values", unrounded, rounded
        )

    def _stored_rounding(self, grad: bool, draw: int) -> list[dict[Key, Distance]]:
        weight_map, dtype = self.candidate.runner.weight_map, self.logic_dtype or torch.float32
        # A table that the reference stores rounded, and the candidate computes afresh.
        tables = [
            name
            for name, tensor in self.reference.runner.weights.items()
            if not isinstance(tensor, nn.Parameter) and name not in weight_map.by_source
        ]
        return [
            reruns.stored_rounding(
                runs.runner, runs.request(grad, dtype), runs.result(grad, dtype), names, draw
            )
            for runs, names in ((self.candidate, weight_map.derived), (self.reference, tables))
            if names and self.dtype.itemsize <= 2
        ]
