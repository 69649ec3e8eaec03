"""Gathers the evidence that `tolerance: auto` asks for, making further runs only as needed."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor, nn

from parity.comparison.runs import ReferenceRuns, Runs
from parity.core.errors import SideError, describe
from parity.judge import limits
from parity.judge.auto import Evidence
from parity.judge.sample import Sample
from parity.judge.scales import GradientScales
from parity.judge.statistics import Gap, gap
from parity.runners.devices import dtype_name
from parity.runners.torch.instance import Key, Results


class Inquiry:
    def __init__(self, reference: ReferenceRuns, candidate: Runs) -> None:
        self.reference, self.candidate = reference, candidate
        self.trial = candidate.trial
        self._rounding: dict[bool, list[Mapping[Key, Gap]]] = {}

    @cached_property
    def logic_refusal(self) -> str | None:
        """Why the logic question stays open, if it does."""
        if error := self.reference.oracle_refusal:
            oracle = dtype_name(self.reference.oracle_dtype or self.reference.side.dtype)
            return (
                f"the reference cannot run in float64 ({describe(error)}), so the oracle is the "
                f"reference in {oracle}"
            )
        if not self.candidate.side.implementation.float64:
            return "the candidate cannot run in float64"
        try:
            leaks = self.candidate.results(self.candidate.grad, torch.float64).leaks
        except SideError as refusal:
            return f"the candidate cannot run in float64 ({describe(refusal)})"
        if narrow := sorted(dtype_name(dtype) for dtype in leaks if dtype.itemsize <= 2):
            return f"part of the candidate stays in {narrow[0]} in a float64 run"
        return None

    @cached_property
    def logic_dtype(self) -> torch.dtype | None:
        """What logic is asked in: float64 or, failing that in a 16-bit job, float32."""
        if self.logic_refusal is None:
            return torch.float64
        side, grad = self.candidate.side, self.candidate.grad
        if side.dtype.itemsize > 2 or side.implementation.costly:
            return None
        ours, theirs = (r.attempt(grad, torch.float32) for r in (self.reference, self.candidate))
        return torch.float32 if ours and theirs and not theirs.leaks else None

    @cached_property
    def scales(self) -> GradientScales:
        return GradientScales(self.reference.oracle(True).tensors)

    def evidence(self, sample: Sample, grad: bool, scale: float = 1.0) -> Evidence:
        key = Key(sample.kind, sample.name)

        def of(results: Results | None, factor: float = 1.0) -> Tensor | None:
            if results is None or key not in results.tensors:
                return None
            tensor = results.tensors[key]
            if tensor is None:
                return torch.zeros_like(sample.reference, dtype=torch.float64)
            if tensor.shape != sample.reference.shape:
                return None
            return (tensor if factor == 1 else tensor * factor).to(sample.reference.device)

        oracle = of(self.reference.oracle(grad))
        wide = None if self.logic_refusal else self.candidate.attempt(grad, torch.float64)
        scales = self.scales if sample.is_gradient else None
        evidence = Evidence(
            oracle=sample.reference if oracle is None else oracle,
            dtype=self.reference.side.dtype,
            candidate64=None if oracle is None else of(wide, scale),
            reference32=lambda: of(self.reference.attempt(grad, torch.float32)),
            candidate32=lambda: of(self.candidate.attempt(grad, torch.float32), scale),
            stored_rounding=lambda: self._stored_rounding(key, grad),
            second_look=lambda: self.reference.second_look(grad).errors.get(key, Gap()),
            unstable=lambda: self.reference.second_look(grad).unstable.get(key),
            neighbours=scales.neighbours(*key) if scales else 0.0,
            greatest=scales.greatest if scales else 0.0,
            spread=max(self.reference.widest_spread, limits.SHARP_SPREAD * self.trial.enlarged),
            peak=self.reference.highest_score,
            without_ties=lambda keep: self._gap_without_ties(key, grad, keep, scale),
            stray_bfloat16=lambda keep: self._stray_bfloat16(key, grad, keep),
            precision=self.trial.precision,
            leaky=wide is not None and bool(wide.leaks),
        )
        # On a copy: a cycle through the lambda would keep every run's tensors until a collection.
        return replace(evidence, in_float32=lambda: self._in_float32(sample, grad, evidence))

    def _in_float32(
        self, sample: Sample, grad: bool, evidence: Evidence
    ) -> tuple[Sample, Evidence] | None:
        if self.logic_dtype != torch.float32:
            return None
        key, ours, theirs = (
            Key(sample.kind, sample.name),
            evidence.reference32(),
            evidence.candidate32(),
        )
        if ours is None or theirs is None:
            return None

        def noise() -> Gap:
            own = self.reference.second_look(grad, torch.float32).errors.get(key, Gap())
            # In these limits' multiples, stored rounding counts for what it does in float64.
            return own + evidence.stored_rounding() * limits.stored_share()

        return replace(sample, reference=ours, candidate=theirs), replace(
            evidence, dtype=torch.float32, second_look=noise
        )

    def _gap_without_ties(
        self, key: Key, grad: bool, keep: Tensor | None, scale: float
    ) -> Gap | None:
        ours, theirs = (runs.without_ties(grad) for runs in (self.reference, self.candidate))
        if ours is None or theirs is None:
            return None
        oracle, candidate = ours.tensors.get(key), theirs.tensors.get(key)
        if oracle is None or candidate is None or oracle.shape != candidate.shape:
            return None
        return gap(candidate.to(oracle.device) * scale, oracle, keep)

    def _stray_bfloat16(self, key: Key, grad: bool, keep: Tensor | None) -> tuple[str, Gap] | None:
        dtype = self.logic_dtype if self.reference.side.dtype == torch.float16 else None
        exact = self.candidate.attempt(grad, dtype) if dtype else None
        if dtype is None or exact is None or not exact.in_bfloat16:
            return None
        if self.reference.oracle(grad).in_bfloat16:
            return None
        if (rounded := self.candidate.with_bfloat16(grad, dtype)) is None:
            return None
        first, second = exact.tensors.get(key), rounded.tensors.get(key)
        if first is None or second is None or first.shape != second.shape:
            return None
        what = "tables" if exact.in_bfloat16 == ["tables"] else "values"
        return what, gap(second, first, keep)

    def _stored_rounding(self, key: Key, grad: bool) -> Gap:
        if grad not in self._rounding:
            weight_map, side = self.candidate.instance().map, self.reference.side
            # A table that the reference stores rounded, and the candidate computes afresh.
            tables = tuple(
                name
                for name, tensor in side.weights.items()
                if not isinstance(tensor, nn.Parameter) and name not in weight_map.by_source
            )
            self._rounding[grad] = [
                runs.stored_rounding(grad, names, self.logic_dtype or torch.float32)
                for runs, names in ((self.candidate, weight_map.derived), (self.reference, tables))
                if names and side.dtype.itemsize <= 2
            ]
        return sum((effect.get(key, Gap()) for effect in self._rounding[grad]), Gap())
