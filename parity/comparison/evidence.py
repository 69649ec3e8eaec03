"""Collects the evidence for `tolerance: auto`. A costly run is made only if a verdict needs it."""

from functools import cached_property
from typing import Any, get_args

import torch
from torch import Tensor, nn

from parity.comparison import reruns
from parity.comparison.runs import ReferenceRuns, Runs
from parity.core.errors import SideError, describe
from parity.judge.auto import judge, judge_widened_runs
from parity.judge.dtypes import dtype_name
from parity.judge.evidence import Bfloat16Casts, Costly, Evidence, Unmeasured
from parity.judge.rule import SHARP_SPREAD
from parity.judge.sample import Sample
from parity.judge.scales import GradientScales
from parity.judge.statistics import Gap
from parity.report.tensors import TensorRow
from parity.runners.result import Key, Result

_COSTLY: frozenset[Costly] = frozenset(get_args(Costly))


class EvidenceCollector:
    def __init__(self, reference: ReferenceRuns, candidate: Runs) -> None:
        self.reference, self.candidate = reference, candidate
        self.trial, self.dtype = candidate.trial, reference.runner.dtype
        #: With gradients and without, what has been measured. One run serves every tensor.
        self._measured: dict[bool, dict[Costly, Any]] = {True: {}, False: {}}
        self._with_casts: dict[bool, Result | None] = {}

    @cached_property
    def logic_refusal(self) -> str | None:
        """Why the logic question cannot be asked in float64, if it cannot."""
        if error := self.reference.oracle_refusal:
            return (
                f"the reference cannot run in float64 ({describe(error)}), so the oracle is the "
                f"reference in {dtype_name(self.reference.oracle_dtype or self.dtype)}"
            )
        if not self.candidate.runner.abilities.float64:
            return "the candidate cannot run in float64"
        try:
            narrow = self.candidate.result(self.candidate.grad, torch.float64).narrow_dtypes
        except SideError as refusal:
            return f"the candidate cannot run in float64 ({describe(refusal)})"
        if half := sorted(set(narrow) - {"float32"}):
            return f"part of the candidate stays in {half[0]} in a float64 run"
        return None

    @cached_property
    def logic_dtype(self) -> torch.dtype | None:
        """What logic is asked in: float64 or, failing that in a 16-bit job, float32."""
        if self.logic_refusal is None:
            return torch.float64
        if self.dtype.itemsize > 2 or self.candidate.runner.implementation.costly:
            return None
        reference = self.reference.attempt(self.candidate.grad, torch.float32)
        candidate = self.candidate.attempt(self.candidate.grad, torch.float32)
        return torch.float32 if reference and candidate and not candidate.narrow_dtypes else None

    @cached_property
    def scales(self) -> GradientScales:
        return GradientScales(self.reference.oracle(True).tensors)

    @cached_property
    def score_spread(self) -> float:
        return max(self.reference.widest_spread, SHARP_SPREAD * self.trial.enlarged)

    def judge(self, sample: Sample, grad: bool, scale: float = 1.0) -> TensorRow | None:
        """The verdict on `sample`, in which the candidate's values are `scale` times its own."""
        decide = judge if self.trial.finite else judge_widened_runs
        while True:
            try:
                return decide(sample, self.evidence(sample, grad, scale))
            except Unmeasured as needed:
                self._measure(needed.name, grad)

    def _measure(self, name: Costly, grad: bool) -> None:
        reference, candidate = self.reference, self.candidate
        found: object
        if name in ("reference32", "candidate32"):
            found = (reference if name == "reference32" else candidate).attempt(grad, torch.float32)
        elif name in ("noise", "noise32"):
            found = reference.noise(grad, None if name == "noise" else torch.float32)
        elif name == "untied":
            sides = reference, candidate
            found = [reruns.without_ties(s.runner, s.request(grad, torch.float64)) for s in sides]
        else:
            found = self._stored_rounding(grad)
        self._measured[grad][name] = found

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

        oracle = of(self.reference.oracle(grad))
        wide = None if self.logic_refusal else self.candidate.attempt(grad, torch.float64)
        if in_float32 := self.logic_dtype == torch.float32:
            self._measure("reference32", grad)
            self._measure("candidate32", grad)
        noise, noise32 = measured.get("noise"), measured.get("noise32")
        untied = list(map(of, measured.get("untied", (None, None)), (1.0, scale)))
        return Evidence(
            oracle=sample.reference if oracle is None else oracle,
            dtype=self.dtype,
            candidate64=None if oracle is None else of(wide, scale),
            logic_in_float32=in_float32,
            partly_float32=wide is not None and bool(wide.narrow_dtypes),
            bfloat16_casts=self._bfloat16_casts(key, grad),
            nearby_gradient=self.scales.nearby(*key) if sample.is_gradient else 0.0,
            largest_gradient=self.scales.largest if sample.is_gradient else 0.0,
            score_spread=self.score_spread,
            score_size=self.reference.highest_score,
            precision=self.trial.precision,
            unmeasured=_COSTLY - frozenset(measured),
            reference32=of(measured.get("reference32")),
            candidate32=of(measured.get("candidate32"), scale),
            noise=noise.errors.get(key, Gap()) if noise else Gap(),
            noise32=noise32.errors.get(key, Gap()) if noise32 else Gap(),
            unstable=noise.unstable.get(key) if noise else None,
            stored_rounding=sum(
                (e.get(key, Gap()) for e in measured.get("stored_rounding", ())), Gap()
            ),
            untied=None if untied[0] is None or untied[1] is None else (untied[0], untied[1]),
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

    def _stored_rounding(self, grad: bool) -> list[dict[Key, Gap]]:
        weight_map, dtype = self.candidate.runner.weight_map, self.logic_dtype or torch.float32
        # A table that the reference stores rounded, and the candidate computes afresh.
        tables = [
            name
            for name, tensor in self.reference.runner.weights.items()
            if not isinstance(tensor, nn.Parameter) and name not in weight_map.by_source
        ]
        return [
            reruns.stored_rounding(
                runs.runner, runs.request(grad, dtype), runs.result(grad, dtype), names
            )
            for runs, names in ((self.candidate, weight_map.derived), (self.reference, tables))
            if names and self.dtype.itemsize <= 2
        ]
