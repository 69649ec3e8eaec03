"""Both sides on one trial: lines their tensors up, and has each judged."""

from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import replace
from functools import cached_property

import torch
from torch import Tensor

from parity.comparison.evidence import EvidenceCollector
from parity.comparison.filters import without_open_choices
from parity.comparison.runs import ReferenceRuns, Runs
from parity.comparison.ties import Ties
from parity.judge.budget import is_logits, judge_budget
from parity.judge.dtypes import dtype_name, has_float64
from parity.judge.fixed import judge_fixed
from parity.judge.rule import Rule, is_zero_gradient
from parity.judge.sample import Sample, structural_row
from parity.judge.special import judge_finite
from parity.judge.statistics import identical, size_of
from parity.report import wording
from parity.report.base import Verdict
from parity.report.schema import Gap
from parity.report.tensors import TensorRow
from parity.sides.example import real_part
from parity.sides.result import Key, Result
from parity.sides.shards import holders
from parity.sides.torch.submodules import derived_constants, uses_weight
from parity.sides.torch.weights.inference import is_constant
from parity.sides.torch.weights.mapping import is_learnt
from parity.spec.contract import is_under, line_to_add
from parity.spec.tolerance import Budget

_SEVERITY = {Verdict.PASS: 0, Verdict.INCONCLUSIVE: 1, Verdict.ERROR: 1, Verdict.FAIL: 2}


def severity(row: TensorRow) -> tuple[int, float]:
    return _SEVERITY[row.verdict], row.ratio


def with_ranks(row: TensorRow, found: Result) -> TensorRow:
    """A failing row of a side of several processes, with those that hold its worst element."""
    key = Key(row.kind, row.name)
    if row.verdict != Verdict.FAIL or row.worst is None or key not in found.shards:
        return row
    ranks = holders(found[key], found.shards[key], tuple(row.worst.index))
    return row.model_copy(update={"ranks": ranks})


class Comparison:
    def __init__(
        self,
        *,
        reference: ReferenceRuns,
        candidate: Runs,
        rule: Rule,
        outputs: bool = True,
        as_given: Callable[[], EvidenceCollector] | None = None,
    ) -> None:
        self.reference, self.candidate, self.rule = reference, candidate, rule
        self.trial = candidate.trial
        self._outputs = outputs
        #: Each tensor that has no row has one of these.
        self.gaps: list[Gap] = []
        self.evidence = EvidenceCollector(reference, candidate, as_given)
        self._ties = Ties(reference)

    @cached_property
    def rows(self) -> list[TensorRow]:
        """A row for each tensor; for an output, the worse of its runs in the two modes."""
        rows: dict[Key, TensorRow] = {}
        if self.rule.is_automatic and self.reference.runner.is_large:
            # First, so that the float64 weights are gone before the other gradients are made.
            self.evidence.logic_refusal  # noqa: B018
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

    def merge(self, rows: Iterable[TensorRow]) -> None:
        """Let the rows of a further question replace those of the same tensors that are milder."""
        places = {Key(row.kind, row.name): at for at, row in enumerate(self.rows)}
        for row in rows:
            if (at := places.get(Key(row.kind, row.name))) is not None:
                self.rows[at] = max(self.rows[at], row, key=severity)

    def excuse(self, keys: Collection[Key], why: str, *, cleared_by: str) -> None:
        """Turn these tensors' rows into gaps."""
        for row in [row for row in self.rows if Key(row.kind, row.name) in keys]:
            self.rows.remove(row)
            self._leave_out(row.name, why, seen=row.ratio, cleared_by=cleared_by)

    def _leave_out(
        self, name: str, why: str, *, seen: float | None = None, cleared_by: str | None = None
    ) -> None:
        self.gaps.append(Gap(what=name, why=why, tensor=True, seen=seen, cleared_by=cleared_by))

    @property
    def failed(self) -> bool:
        return any(row.verdict == Verdict.FAIL for row in self.rows)

    @property
    def has_no_grad_path(self) -> bool:
        """Whether the candidate gives other bits under no_grad than with gradients."""
        if not (self.candidate.grad and self.trial.no_grad):
            return False
        tracked, plain = self.candidate.result(True).outputs, self.candidate.result(False).outputs
        return not all(name in tracked and identical(t, tracked[name]) for name, t in plain.items())

    def _modes_agree(self, rows: Iterable[TensorRow]) -> bool:
        """Whether the runs under no_grad would only give these passing rows again."""
        passed = all(row.verdict == Verdict.PASS for row in rows)
        # Under a probe, the candidate's equal bits are enough: they have just passed.
        sides = (self.candidate,) if self.trial.probe else (self.reference, self.candidate)
        return self.candidate.grad and passed and all(runs.modes_agree for runs in sides)

    def _rows(self, grad: bool) -> Iterator[TensorRow]:
        expected, found = self.reference.result(grad), self.candidate.result(grad)
        contract = self.candidate.runner.contract
        excused = {"output": contract.omits, "cache": contract.omits, "input": contract.overwrites}
        for key, reference in expected.tensors.items():
            asked = (
                self.candidate.backward
                if key.is_gradient
                else self._outputs or key.kind != "output"
            )
            # Where neither side has a gradient, there is no tensor.
            if not asked or (reference is None and found.tensors.get(key) is None):
                continue
            before = len(self.gaps)
            if is_under(key.name, excused.get(key.kind, ())):
                self._leave_out(
                    key.name, "the candidate need not give it", cleared_by="its contract"
                )
            elif (row := self._row(key, grad, reference, found)) is None:
                assert len(self.gaps) > before, f"{key} has neither a measurement nor a gap"
            elif row.question == "finite" and not self.trial.finite:
                why = "sound code may overflow on this trial"
                self._leave_out(key.name, "it is not finite", seen=row.ratio, cleared_by=why)
            else:
                yield row
        for name, kind in expected.objects.items():
            self._leave_out(name, f"it is a {kind}, not a tensor")
        for name, text in expected.others.items():
            if (other := found.others.get(name)) != text and not is_under(name, contract.omits):
                yield structural_row(name, "output", [], wording.other_text(text, other))

    def _row(
        self, key: Key, grad: bool, reference: Tensor | None, found: Result
    ) -> TensorRow | None:
        candidate, problem = found.tensors.get(key), None
        if key.kind == "cache":
            if any(not real.all() for real in self.trial.example.real.values()):
                self._leave_out(key.name.partition(".")[0], "a cache may hold anything at padding")
                return None
            if candidate is None or reference is None or candidate.shape != reference.shape:
                self._leave_out(key.name.partition(".")[0], "the candidate's has another layout")
                return None
        if reference is None:
            assert candidate is not None
            reference = torch.zeros_like(candidate)
        if candidate is None:
            if key.kind == "output":
                problem = wording.missing_output(list(found.outputs))
                if found.outputs.keys() & self.reference.result(grad).outputs.keys():
                    problem += f"; {line_to_add('omits', [key.name])}"
            elif reason := self._why_unchecked(key, found):
                self._leave_out(key.name, reason)
                return None
            elif key.kind == "input":
                problem = wording.NOT_WRITTEN
            elif not self._is_zero(key, reference):
                problem = wording.MISSING
        elif candidate.shape != reference.shape:
            problem = wording.other_shape(list(reference.shape), list(candidate.shape))
        elif candidate.is_floating_point() != reference.is_floating_point():
            problem = wording.OTHER_DTYPE.format(
                *(dtype_name(t.dtype) for t in (candidate, reference))
            )
        if problem:
            return structural_row(key.name, key.kind, list(reference.shape), problem)
        row = self.judge(self.sample(key, grad), grad)
        if row and found.shards and row.dtype == "float64":  # It may describe the widened run.
            found = self.candidate.attempt(grad, torch.float64) or found
        return row and with_ranks(row, found)

    def _why_unchecked(self, key: Key, found: Result) -> str | None:
        """Why a tensor that the candidate did not give is no fault; None if it is one."""
        if key.kind == "input":
            scratch = key.name in self.trial.example.data[:1]
            return "only the reference works in place on it" if scratch else None
        if key.is_gradient and key.name in self.evidence.quantised:
            return "it is quantised"
        inputs = self.trial.example.tensors()
        marked = [name for name, tensor in inputs.items() if tensor.requires_grad]
        if key.kind == "input_grad" and marked and key.name not in marked:
            return f"only {', '.join(marked[:3])} had requires_grad set"
        if key in found.tensors:
            derived = key.kind != "input_grad" and self._has_trained_copy(key, found)
        else:
            derived = self._could_be_in_derived(key, found)
            if not derived and self._may_be_folded(key, found):
                return "it is a norm's, still at 1 or 0, and may have been folded into a matrix"
        return "no tensor of the candidate's is known to stand for it" if derived else None

    def _has_trained_copy(self, key: Key, found: Result) -> bool:
        """Whether a weight that got no gradient is only kept, and another tensor trains for it."""
        runner, extra = self.candidate.runner, found.extra_trainable_elements
        weight = self.reference.runner.weights.get(key.name)
        if not found.has_extra_trainable_weights or weight is None:
            return found.has_extra_trainable_weights
        if extra is not None and extra < weight.numel():
            return False
        request = replace(self.candidate.request(True), backward=False)
        return not (runner.abilities.parts and runner.call(uses_weight, request, key.name))

    def _could_be_in_derived(self, key: Key, found: Result) -> bool:
        """Dropping a weight shows in the values, unless it is still all ones or zeros. Such a one
        needs a place where it could have gone: another unpaired weight, or a constant like it."""
        runner, weights = self.candidate.runner, self.reference.runner.weights
        weight = weights.get(key.name)
        if (
            not (found.has_derived_weights and runner.abilities.parts)
            or weight is None
            or not is_constant(weight)
            or (found.has_unmapped_gradients and found.extra_trainable_elements is None)
        ):
            return found.has_derived_weights or found.has_unmapped_gradients
        unpaired = (
            t
            for n, t in weights.items()
            if n not in runner.weight_map.by_source and is_learnt(n, t)
        )
        return not all(map(is_constant, unpaired)) or any(
            count % weight.numel() == 0 for count in runner.call(derived_constants)
        )

    def _may_be_folded(self, key: Key, found: Result) -> bool:
        """Folding a norm weight of ones leaves no trace in a finished module's other weights."""
        name = ".".join([*key.name.split(".")[:-1], "weight"])
        weight = self.reference.runner.weights.get(name)
        if weight is None or key.kind != "param_grad" or Key(key.kind, name) in found.tensors:
            return False
        has_matrix = any(k.kind == key.kind and t.ndim > 1 for k, t in found.gradients.items())
        ones = weight.ndim == 1 and bool((weight == 1).all())
        return ones and has_matrix and not self.candidate.runner.abilities.rebuilds

    def _is_zero(self, key: Key, reference: Tensor) -> bool:
        """Whether a gradient that the candidate lacks is zero anyway."""
        if not reference.any():
            return True
        if not self.rule.is_automatic or key.kind == "buffer":
            return False
        oracle, largest = self.reference.oracle(True).tensors.get(key), self.evidence.scales.largest
        return oracle is None or is_zero_gradient(size_of(oracle), largest, oracle.dtype)

    def sample(self, key: Key, grad: bool) -> Sample:
        """A tensor that at least one side gave. An absent gradient counts as zero."""
        reference = self.reference.result(grad).tensors[key]
        candidate = self.candidate.result(grad).tensors.get(key)
        if reference is None:
            assert candidate is not None
            reference = torch.zeros_like(candidate)
        candidate = torch.zeros_like(reference) if candidate is None else candidate
        both_wide = has_float64(reference.device) and has_float64(candidate.device)
        device = reference.device if both_wide else torch.device("cpu")
        reference, candidate = reference.to(device), candidate.to(device)
        example = self.trial.example
        return Sample(
            name=key.name,
            kind=key.kind,
            reference=reference,
            candidate=candidate,
            real=real_part(example, key.name, reference) if key.kind == "output" else None,
            axes=None if key.kind == "param_grad" else example.axes.get(key.name),
        )

    def judge(self, sample: Sample, grad: bool, scale: float = 1.0) -> TensorRow | None:
        """The verdict on `sample`, or on what it would be with the candidate's values scaled."""
        if scale != 1:
            sample = replace(sample, candidate=sample.candidate * scale)
        row = self._judge(sample, grad, scale)
        if (
            row
            and row.verdict != Verdict.PASS
            and (rest := without_open_choices(self.reference, sample))
        ):
            seen, row = row.ratio, self._judge(rest, grad, scale)
            if scale == 1 and row and row.verdict == Verdict.PASS:
                why = "the reference's choice there is a tie, or within rounding of one"
                what = f"the edge of what {sample.name} keeps"
                self.gaps.append(Gap(what=what, why="it differs", seen=seen, cleared_by=why))
        return row

    def _judge(self, sample: Sample, grad: bool, scale: float) -> TensorRow | None:
        if not self.trial.values:
            return judge_finite(sample)
        if self.trial.tied and (row := self._ties.judge(sample, grad)):
            return row
        if budget := self.rule.budget:
            return self._judge_budget(sample, grad, budget)
        if closeness := self.rule.closeness(sample):
            return judge_fixed(sample, closeness)
        return self.evidence.judge(sample, grad, scale)

    def _judge_budget(self, sample: Sample, grad: bool, budget: Budget) -> TensorRow | None:
        outputs = self.reference.result(grad).outputs
        # A budget on predictions must mean a lone output, whatever that is called.
        lone = sample.kind == "output" and len(outputs) == 1 and sample.reference.ndim > 0
        floor = 0.0
        if sample.is_gradient and self.reference.gradient_scales.is_noise(
            sample.reference, sample.name
        ):
            floor = self.reference.gradient_scales.nearby(sample.kind, sample.name)
        row = judge_budget(sample, budget, logits=lone or is_logits(sample), floor=floor)
        if row is None:
            self._leave_out(sample.name, "the budget says nothing of it")
        return row
