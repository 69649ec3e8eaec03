"""Both sides on one trial: lines their tensors up, and has each judged."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from typing import Literal

import torch
from torch import Tensor

from parity.comparison.evidence import Inquiry
from parity.comparison.runs import ReferenceRuns, Runs
from parity.core.errors import shown
from parity.judge import limits
from parity.judge.auto import judge, logic_in_float32
from parity.judge.budget import is_logits, judge_budget
from parity.judge.fixed import judge_fixed
from parity.judge.sample import Sample, shape_mismatch, structural_row
from parity.judge.scales import GradientScales
from parity.judge.statistics import size_of
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.runners.devices import dtype_name
from parity.runners.torch.instance import Key, Results, real_part
from parity.runners.torch.runner import GivenSide
from parity.spec.tolerance import Budget, Closeness, Tolerance

_SEVERITY = {Verdict.PASS: 0, Verdict.INCONCLUSIVE: 1, Verdict.ERROR: 1, Verdict.FAIL: 2}


def severity(row: TensorRow) -> tuple[int, float]:
    return _SEVERITY[row.verdict], row.ratio


class Comparison:
    def __init__(
        self,
        *,
        reference: ReferenceRuns,
        candidate: Runs,
        tolerance: Literal["auto"] | Tolerance | Budget,
        outputs: bool = True,
    ) -> None:
        self.reference, self.candidate, self.tolerance = reference, candidate, tolerance
        self.trial = candidate.trial
        self._outputs = outputs
        #: Tensors that could not be compared, with the reason.
        self.unchecked: dict[str, str] = {}
        self.inquiry = Inquiry(reference, candidate)

    @cached_property
    def rows(self) -> list[TensorRow]:
        """A row for each tensor; for an output, the worse of its runs in the two modes."""
        rows: dict[Key, TensorRow] = {}
        if self.tolerance == "auto" and self.reference.is_large:
            # First, so that the float64 weights are gone before the other gradients are made.
            self.inquiry.logic_refusal  # noqa: B018
        modes = {True: self.candidate.grad, False: self.trial.no_grad}
        for grad in (mode for mode, wanted in modes.items() if wanted):
            if not grad and self._modes_agree(rows.values()):
                break
            for row in self._rows(grad):
                key = Key(row.kind, row.name)
                if key not in rows or (
                    rows[key].verdict != Verdict.FAIL and severity(row) > severity(rows[key])
                ):
                    only = self.candidate.grad and not grad and row.verdict != Verdict.PASS
                    rows[key] = row.model_copy(update={"no_grad": only, "probe": self.trial.probe})
        return list(rows.values())

    @property
    def failed(self) -> bool:
        return any(row.verdict == Verdict.FAIL for row in self.rows)

    @property
    def has_unlinked_gradients(self) -> bool:
        return self.candidate.backward and self.candidate.results(True).unlinked_gradients

    def _modes_agree(self, rows: Iterable[TensorRow]) -> bool:
        """Whether the runs under no_grad would only give these passing rows again."""
        passed = all(row.verdict == Verdict.PASS for row in rows)
        sides = self.reference, self.candidate
        return self.candidate.grad and passed and all(runs.modes_agree for runs in sides)

    def _rows(self, grad: bool) -> Iterator[TensorRow]:
        ours, theirs = self.reference.results(grad), self.candidate.results(grad)
        for key, reference in ours.tensors.items():
            if key.kind.endswith("_grad") and not self.candidate.backward:
                continue
            if key.kind != "output" or self._outputs:
                row = self._row(key, grad, reference, theirs)
                if row and (self.trial.finite or row.question != "finite"):
                    yield row
        for name, value in ours.others.items():
            if name not in ours.texts:
                self.unchecked[name] = f"it is a {type(value).__name__}, not a tensor"
            elif theirs.others.get(name) != value:
                message = f"is {shown(theirs.others.get(name))}, not {shown(value)}"
                yield structural_row(name, "output", [], message)

    def _row(
        self, key: Key, grad: bool, reference: Tensor | None, theirs: Results
    ) -> TensorRow | None:
        candidate = theirs.tensors.get(key)
        if reference is None:
            if candidate is None:
                return None
            reference = torch.zeros_like(candidate)
        shape = list(reference.shape)
        if candidate is None:
            if key.kind == "output":
                present = ", ".join(list(theirs.outputs)[:8]) or "no tensor"
                message = f"is missing from the candidate, which returns {present}"
                return structural_row(key.name, key.kind, shape, message)
            if reason := self._why_unchecked(key, theirs):
                self.unchecked[key.name] = reason
                return None
            if key.kind == "input":
                return structural_row(key.name, key.kind, shape, "is nothing, unlike the reference")
            if not self._is_zero(key, reference):
                return structural_row(key.name, key.kind, shape, "is missing from the candidate")
        elif candidate.shape != reference.shape:
            return structural_row(key.name, key.kind, shape, shape_mismatch(reference, candidate))
        elif candidate.is_floating_point() != reference.is_floating_point():
            kinds = f"{dtype_name(candidate.dtype)}, not {dtype_name(reference.dtype)}"
            return structural_row(key.name, key.kind, shape, f"is {kinds}")
        return self.judge(self.sample(key, grad), grad)

    def _why_unchecked(self, key: Key, theirs: Results) -> str | None:
        """Why a tensor that the candidate did not give is no fault; None if it is one."""
        if key.kind == "input":
            scratch = key.name in self.trial.example.data[:1]
            return "only the reference works in place on it" if scratch else None
        if key in theirs.tensors:
            derived = key.kind != "input_grad" and theirs.spare_gradients
        else:
            derived = theirs.has_derived or theirs.unlinked_gradients
            if not derived and self._may_be_folded(key, theirs):
                return "it is a norm's, still at 1 or 0, and may have been folded into a matrix"
        return "no tensor of the candidate's is known to stand for it" if derived else None

    def _may_be_folded(self, key: Key, theirs: Results) -> bool:
        """Folding a norm weight of ones leaves no trace in a finished module's other weights."""
        name = ".".join([*key.name.split(".")[:-1], "weight"])
        weight = self.reference.side.weights.get(name)
        if weight is None or key.kind != "param_grad" or Key(key.kind, name) in theirs.tensors:
            return False
        matrices = (t for k, t in theirs.tensors.items() if k.kind == key.kind and t is not None)
        ones = weight.ndim == 1 and bool((weight == 1).all())
        finished = isinstance(self.candidate.side, GivenSide)
        return finished and ones and any(tensor.ndim > 1 for tensor in matrices)

    def _is_zero(self, key: Key, reference: Tensor) -> bool:
        """Whether a gradient that the candidate lacks is zero anyway."""
        if not reference.any():
            return True
        if self.tolerance != "auto" or key.kind == "buffer":
            return False
        exact = self.reference.oracle(True).tensors.get(key)
        return (
            exact is None
            or size_of(exact) <= limits.oracle_noise(exact.dtype) * self.inquiry.scales.greatest
        )

    def sample(self, key: Key, grad: bool) -> Sample:
        """A tensor that at least one side gave. An absent gradient counts as zero."""
        reference = self.reference.results(grad).tensors[key]
        candidate = self.candidate.results(grad).tensors.get(key)
        if reference is None:
            assert candidate is not None
            reference = torch.zeros_like(candidate)
        candidate = torch.zeros_like(reference) if candidate is None else candidate
        if reference.device != candidate.device or reference.device.type == "mps":
            device = "cpu" if "mps" in (reference.device.type, candidate.device.type) else None
            reference = reference.to(device or reference.device)
            candidate = candidate.to(reference.device)
        example = self.trial.example
        return Sample(
            name=key.name,
            kind=key.kind,
            reference=reference,
            candidate=candidate,
            real=real_part(example, key.name, reference) if key.kind == "output" else None,
            axes=None if key.kind == "param_grad" else example.axes.get(key.name),
        )

    def closeness(self, sample: Sample) -> Closeness | None:
        """The `rtol` and `atol` that were stated for this tensor, if any."""
        stated = isinstance(self.tolerance, Tolerance) and self.tolerance
        return stated.for_tensor(sample.name, sample.kind) if stated else None

    def judge(self, sample: Sample, grad: bool, scale: float = 1.0) -> TensorRow | None:
        """The verdict on `sample`, or on what it would be with the candidate's values scaled."""
        if scale != 1:
            sample = replace(sample, candidate=sample.candidate * scale)
        if isinstance(self.tolerance, Budget):
            return self._judge_budget(sample, grad, self.tolerance)
        if closeness := self.closeness(sample):
            return judge_fixed(sample, closeness)
        evidence = self.inquiry.evidence(sample, grad, scale)
        if not self.trial.finite:  # The job's own runs may have overflowed: go by wider ones.
            if evidence.candidate64 is not None:
                sample = replace(sample, reference=evidence.oracle, candidate=evidence.candidate64)
                evidence = replace(evidence, precision=False)
            elif wider := evidence.in_float32():
                return logic_in_float32(*wider)
        return judge(sample, evidence)

    def _judge_budget(self, sample: Sample, grad: bool, budget: Budget) -> TensorRow | None:
        outputs = self.reference.results(grad).outputs
        # A lone output is what a budget on predictions must mean, whatever it is called.
        lone = sample.kind == "output" and len(outputs) == 1 and sample.reference.ndim > 0
        floor = 0.0
        if sample.is_gradient and self._own_scales.is_noise(sample.reference, sample.name):
            floor = self._own_scales.neighbours(sample.kind, sample.name)
        row = judge_budget(sample, budget, logits=lone or is_logits(sample), floor=floor)
        if row is None:
            self.unchecked[sample.name] = "the budget says nothing of it"
        return row

    @cached_property
    def _own_scales(self) -> GradientScales:
        return GradientScales(self.reference.results(True).tensors)
