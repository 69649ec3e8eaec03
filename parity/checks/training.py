"""The training check.

Sound trajectories drift apart, and Adam hides a gradient that is wrong by a factor. So each step is
judged from the reference's state: the loss and gradients on its weights, then the update on its
gradients. The candidate also trains on its own, for the loss curve and the final weights.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from parity.checks.optimizers import (
    RemoteTrajectory,
    State,
    Trajectory,
    narrow_update_row,
    settings_for,
    update_from,
)
from parity.checks.outcome import Outcome
from parity.checks.passes import find_untied, starts_from_other_weights
from parity.checks.settings import TrainingSettings
from parity.checks.whole_updates import WholeUpdates
from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.rows import Comparison, severity
from parity.comparison.trial import Trial
from parity.core.errors import Refusal, SideError
from parity.judge.auto import judge
from parity.judge.budget import judge_budget
from parity.judge.dtypes import float64_device
from parity.judge.evidence import Evidence
from parity.judge.fixed import judge_fixed
from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit, Sample
from parity.judge.statistics import measure, size_of
from parity.judge.thresholds import DRIFT_MULTIPLE, DRIFT_SHARE, FLOAT64_NOISE
from parity.report import wording
from parity.report.base import Verdict
from parity.report.measurements import Training, TrainingStep
from parity.report.tensors import TensorRow
from parity.sides.example import Example
from parity.sides.result import named_outputs
from parity.spec.optimizer import OptimizerSettings


def check(pair: Pair, settings: TrainingSettings) -> Outcome:
    # The loss is this check's only output, and its gradients are always compared.
    plan = replace(pair.plan, checks={"forward": None, "backward": None}, whole_gradients=True)
    run = _Run(replace(pair, plan=plan, reuse=ReferenceReuse()), settings)
    outcome = run.outcome
    steps = [run.step(number) for number in range(1, settings.steps + 1)]
    first = next((step.step for step in steps if step.ratio > 1), None)
    if first == 1 and starts_from_other_weights(pair, outcome):
        return outcome
    outcome.rows = list(run.worst.values())
    if first is None:
        outcome.rows += [*run.final_rows(), *run.curve_row(steps)]
    if "backward" not in pair.plan.checks:
        find_untied(pair, outcome)
    if first is None and pair.candidate.weight_map.untied:
        first = 1  # The first update makes them differ.
    if not run.trained:
        message = "training moved no weight of the reference, so a wrong update would pass too"
        outcome.find("training", Verdict.INCONCLUSIVE, message)
    outcome.sections["training"] = Training(steps=steps, first_failing_step=first)
    return outcome


def _loss_only(pair: Pair) -> Example:
    outputs = pair.original.reference.result(False).outputs
    scalars = [name for name, t in outputs.items() if t.numel() == 1 and t.is_floating_point()]
    name = "loss" if "loss" in scalars else scalars[0] if len(scalars) == 1 else None
    if name is None:
        reason = "training needs one scalar output, or one named loss; the model returns "
        raise SideError("reference", "training", Refusal(reason + ", ".join(outputs)))
    select = pair.example.select

    def loss(output: Any) -> dict[str, Tensor]:
        return {"loss": named_outputs(select(output))[name].reshape(())}

    return replace(pair.example, select=loss, upstream={"loss": torch.ones(())})


class _Run:
    def __init__(self, pair: Pair, settings: TrainingSettings) -> None:
        self.pair, self.outcome = pair, Outcome()
        self.example = _loss_only(pair)
        sides = (pair.reference, pair.candidate)
        self.optimizers = [settings_for(side, settings) for side in sides]
        local = pair.candidate.abilities.modules
        self.reference = Trajectory(pair.reference, self.optimizers[0], self.example, None)
        self.candidate = (
            Trajectory(pair.candidate, self.optimizers[1], self.example, None)
            if local
            else RemoteTrajectory(pair.candidate, self.optimizers[1], self.example)
        )
        # Torch's own optimisers step each tensor apart from the others, from a known state.
        known = local and not any(each.python for each in self.optimizers)
        self.whole = None if known else WholeUpdates(pair, self.optimizers, self.outcome)
        self.start = {name: weight.clone() for name, weight in self.reference.weights().items()}
        self.worst: dict[tuple[str, str], TensorRow] = {}
        self.failed = self.trained = False
        self.steps = settings.steps
        #: Where every gradient so far was zero in exact arithmetic, so that Adam moved on noise.
        self.zero_gradient: dict[str, Tensor] = {}

    def step(self, number: int) -> TrainingStep:
        comparison = None if self.failed else self._comparison(number)
        losses = self.reference.loss_and_gradients(), self.candidate.loss_and_gradients()
        rows = []
        if not self.failed:
            rows = [
                *(self._gradient_rows(comparison) if comparison else ()),
                *self._update_rows(number),
                *(self._narrow_rows() if number == 1 else ()),
                *self._own_loss_row(*losses),
            ]
            self.failed = any(row.verdict == Verdict.FAIL for row in rows)
        for row in rows:
            key = (row.kind, row.name)
            if self.failed or key not in self.worst or severity(row) > severity(self.worst[key]):
                self.worst[key] = row.model_copy(update={"step": number, "probe": None})
        self.reference.step()
        self.candidate.step()
        ratio = max((row.ratio for row in rows if row.verdict != Verdict.INCONCLUSIVE), default=0.0)
        return TrainingStep(
            step=number, reference_loss=losses[0], candidate_loss=losses[1], ratio=ratio
        )

    def _comparison(self, number: int) -> Comparison | None:
        """Both sides on the reference's present weights."""
        pair, weights = self.pair, {}
        if number > 1:
            weights = {
                n: w.to(pair.reference.weights[n].dtype, copy=True)
                for n, w in self.reference.weights().items()
            }
            if not weights.keys() <= pair.changeable:
                self.outcome.notes.append(
                    "Steps after the first are judged only by the final weights: the "
                    "candidate's weights cannot all be paired with the reference's."
                )
                return None
        trial = Trial(example=self.example, weights=weights, probe=f"step {number}", no_grad=False)
        return pair.compare(trial)

    def _gradient_rows(self, comparison: Comparison) -> Iterator[TensorRow]:
        for row in with_details(comparison, 3) if comparison.failed else comparison.rows:
            if not row.kind.startswith("input"):
                yield row.model_copy(update={"kind": "loss"}) if row.kind == "output" else row
        self.outcome.gaps += comparison.gaps
        self.outcome.failure = comparison if comparison.failed else None
        if self.pair.rule.is_automatic:
            self.outcome.logic = self.pair.original.evidence.why_logic_is_open is None
            gradients = comparison.reference.oracle(True).gradients
            oracle = {key.name: t for key, t in gradients.items() if key.kind == "param_grad"}
            noise = FLOAT64_NOISE * max(map(size_of, oracle.values()), default=0.0)
            for name, gradient in oracle.items():
                self.zero_gradient[name] = self.zero_gradient.get(name, True) & (
                    gradient.abs() <= noise
                )

    def _own_loss_row(self, reference: float, candidate: float) -> Iterator[TensorRow]:
        """A stated tolerance holds for the losses that the two sides reach on their own, too."""
        losses = torch.tensor([reference, candidate], dtype=torch.float64)
        sample = Sample(name="loss", kind="loss", reference=losses[0], candidate=losses[1])
        if row := self._stated(sample):
            yield row

    def _stated(self, sample: Sample) -> TensorRow | None:
        """The row under a fixed tolerance or a budget; None if the automatic rule applies."""
        if budget := self.pair.rule.budget:
            return judge_budget(sample, budget)
        closeness = self.pair.rule.closeness(sample)
        return judge_fixed(sample, closeness) if closeness else None

    def _update_rows(self, number: int) -> Iterator[TensorRow]:
        if self.whole:
            yield from self.whole.rows(self.reference.gradients(), self._stated)
            self.trained |= self.whole.moved
            return
        if number > 1 and self.trained and self.optimizers[0] == self.optimizers[1]:
            return  # One optimiser cannot disagree with itself at a later step.
        weights, states = self.reference.weights(), self.reference.states()
        for name, gradient in self.reference.gradients().items():
            update = partial(_update, weights[name], gradient, states[name])
            first, second = self.optimizers
            reference = update(first, gradient.dtype)
            candidate = reference if first == second else update(second, gradient.dtype)
            self.trained |= bool(reference.any())
            sample = Sample(name=name, kind="update", reference=reference, candidate=candidate)
            if first == second:
                yield sample.row(ErrorAndLimit("exact", 0, 0, wording.SAME_OPTIMIZER))
            elif row := self._stated(sample):
                yield row
            else:
                # An update is rounded with the weight that it is added to, which hides a small
                # error. In float64 it is not, so there the limit follows the update's own size.
                oracle, wide = update(first, torch.float64), update(second, torch.float64)
                yield judge(sample, Evidence(oracle=oracle, dtype=reference.dtype, wide=wide))

    def _narrow_rows(self) -> Iterator[TensorRow]:
        weights, side = self.reference.weights(), self.pair.candidate
        if not self.pair.rule.is_automatic or not side.abilities.parts:
            return
        for name, gradient in self.reference.gradients().items():
            dtype = self.pair.reference.weights[name].dtype
            try:
                row = narrow_update_row(side, name, weights[name], gradient, self.optimizers, dtype)
            except SideError as error:
                if not self.whole:
                    raise
                self.outcome.leave_out("a step on 16-bit weights", f"it raised {error}")
                return
            yield from [row] if row else ()

    def final_rows(self) -> Iterator[TensorRow]:
        reference, candidate = self.reference.weights(), self.candidate.weights()
        for name in (name for name in reference if name in candidate):
            start, final = self.start[name], candidate[name].to(reference[name].device)
            sample = Sample(name=name, kind="weight", reference=reference[name], candidate=final)
            if row := self._stated(sample):
                yield row
                continue
            oracle = self._oracle[0].get(name, reference[name]).to(float64_device(start.device))
            keep = (
                ~self.zero_gradient[name].to(oracle.device) if name in self.zero_gradient else None
            )
            distance = measure(start, oracle, keep=keep).between.rms
            yield _judge_drift(sample, oracle, distance, start.dtype, keep)

    def curve_row(self, steps: list[TrainingStep]) -> Iterator[TensorRow]:
        """The losses that the candidate reaches on its own: stale state shows only here."""
        if not self.pair.rule.is_automatic:
            return
        losses = [[s.reference_loss for s in steps], [s.candidate_loss for s in steps]]
        reference, candidate, oracle = torch.tensor(
            [*losses, self._oracle[1] or losses[0]], dtype=torch.float64
        )
        sample = Sample(name="loss curve", kind="loss", reference=reference, candidate=candidate)
        yield _judge_drift(sample, oracle, float(oracle.max() - oracle.min()), self.pair.dtype)

    @cached_property
    def _oracle(self) -> tuple[dict[str, Tensor], list[float]]:
        """The reference's final weights and its losses in float64; none if it cannot run there."""
        losses = []
        try:
            oracle = Trajectory(
                self.pair.reference, self.optimizers[0], self.example, torch.float64
            )
            for _ in range(self.steps):
                losses.append(oracle.loss_and_gradients())
                oracle.step()
        except SideError:
            return {}, []
        return oracle.weights(), losses


def _update(
    weight: Tensor, gradient: Tensor, state: State, settings: OptimizerSettings, dtype: torch.dtype
) -> Tensor:
    device = float64_device(weight.device)
    state = {key: value.to(device) for key, value in state.items()}
    return update_from(settings, weight.to(device), gradient.to(device), state, dtype)


def _judge_drift(
    sample: Sample, oracle: Tensor, distance: float, dtype: torch.dtype, keep: Tensor | None = None
) -> TensorRow:
    measured = measure(oracle, sample.candidate, sample.reference, keep=keep)
    limit = Rule.drift_limit(measured.size, measured.gaps[1], distance, dtype)
    origin = wording.drift_limit(DRIFT_MULTIPLE, DRIFT_SHARE)
    return sample.row(ErrorAndLimit("precision", measured.gaps[0].rms, limit, origin), measured)
