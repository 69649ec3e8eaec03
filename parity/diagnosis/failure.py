"""The failure under study: on which trial, in which pass, and in what dtype it shows best."""

import re
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.comparison.trial import Trial
from parity.core.descriptors import COMPILED
from parity.judge.rule import LOGIC_LIMIT, Rule
from parity.judge.statistics import Distance, Limit, ratio
from parity.judge.thresholds import FLOAT64_NOISE, ORDER_OF_SUMS
from parity.probes.defaults import moved
from parity.report.base import Verdict
from parity.report.tensors import TensorRow, is_gradient
from parity.sides import tree
from parity.sides.example import real_part
from parity.sides.request import Request, call_once
from parity.sides.result import Key, Result
from parity.sides.runner import Runner
from parity.sides.torch.instance import Instance
from parity.sides.torch.observers.module_log import ModuleLog
from parity.sides.torch.observers.sketches import Layout, Sketch, sketch

#: Share of the largest gradient that is added to each one's size, so that the float64 noise in a
#: gradient that is exactly zero stays under the limit.
GRADIENT_FLOOR = FLOAT64_NOISE / LOGIC_LIMIT
# A gap in a wider dtype explains a failure in the job's dtype if it is at least this share of it.
_EXPLAINS = 0.05
# Gradients amplify a fault in forward, so a gap in outputs this much smaller is still their source.
_AMPLIFIED = 100.0


class OutOfTime(BaseException):
    """Not an `Exception`, so that it passes through a side's own handlers and is not its fault."""


class Clock:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    @contextmanager
    def share(self, fraction: float) -> Iterator[None]:
        """Allow one step this much of the time that is left."""
        deadline = self._deadline
        self._deadline = time.monotonic() + self.left * fraction if fraction < 1 else deadline
        try:
            yield
        finally:
            self._deadline = deadline


@dataclass(frozen=True)
class Results:
    """Sketches of a run's outputs, or of its gradients."""

    tensors: Mapping[Key, Sketch]
    #: The tensors that did not come, and are known to be zero.
    zero: frozenset[Key] = frozenset()

    def knows(self, key: Key) -> bool:
        """False for a gradient that may have gone to a tensor with no counterpart."""
        return key.kind == "output" or key in self.tensors or key in self.zero

    def comparable_with(self, other: "Results") -> "Results":
        return Results({key: each for key, each in self.tensors.items() if other.knows(key)})

    @cached_property
    def largest_gradient(self) -> float:
        return max((s.size.rms for k, s in self.tensors.items() if k.is_gradient), default=0.0)

    def scales(self) -> dict[Key, float]:
        """What each tensor's error is relative to."""
        floor = GRADIENT_FLOOR * self.largest_gradient
        return {key: each.size.rms + floor for key, each in self.tensors.items()}

    def gap(self, other: "Results") -> float:
        """The largest relative error among the other's tensors."""
        errors = (
            ratio(self.tensors[key].distance(other.tensors.get(key)).rms, scale)
            for key, scale in self.scales().items()
            if other.knows(key)
        )
        return max(errors, default=0.0)


@dataclass(frozen=True, kw_only=True)
class Failure:
    pair: Pair
    comparison: Comparison
    clock: Clock
    #: logic: the sides differ in float64, and are studied there. precision: they agree there.
    #: no float64: one cannot run there, so either kind of fault has to be told from rounding.
    #: budget: the candidate is inexact on purpose, and is measured against the reference as it is.
    kind: Literal["logic", "precision", "no float64", "budget"]
    stage: Literal["forward", "backward", "no_grad"] = "forward"
    #: A 16-bit candidate that refuses float64 runs in float32, and differs there too.
    in_float32: bool = False
    #: The outputs differ, but are so few numbers that the gradients are studied with them.
    whole_pass: bool = False
    #: The search found it at other sizes than the user's.
    resized: bool = False
    #: Copies made with `replace` share these, since a large side does not keep its instances.
    instances: dict[object, Instance] = field(default_factory=dict)

    def on(self, comparison: Comparison, pair: Pair | None = None) -> "Failure":
        return replace(self, comparison=comparison, pair=pair or self.pair, instances={})

    @property
    def trial(self) -> Trial:
        return self.comparison.trial

    @property
    def dtype(self) -> torch.dtype | None:
        """What the sides are run in; None for the job's dtype."""
        return torch.float64 if self.kind == "logic" else torch.float32 if self.in_float32 else None

    @property
    def rounding(self) -> torch.dtype:
        """The dtype whose rounding is in what the sides give."""
        return self.dtype or self.pair.dtype

    @property
    def grad(self) -> bool:
        return self.stage != "no_grad" and self.comparison.candidate.grad

    @property
    def backward(self) -> bool:
        return self.stage == "backward"

    @property
    def compiled(self) -> bool:
        return any(re.search(COMPILED, event) for event in self.pair.original.candidate.events)

    @property
    def failed_rows(self) -> list[TensorRow]:
        failed = (row for row in self.comparison.rows if row.verdict == Verdict.FAIL)
        return sorted(failed, key=lambda row: (row.kind != "output", -row.ratio))

    @cached_property
    def layout(self) -> Layout:
        return Layout(self.trial.example)

    def instance(self, side: Runner, dtype: torch.dtype | None) -> Instance:
        if (side, dtype) not in self.instances:
            self.instances[side, dtype] = side.instance(dtype, self.trial.weights)
        return self.instances[side, dtype]

    @property
    def reference(self) -> Instance:
        return self.instance(self.pair.reference, self.dtype)

    @property
    def candidate(self) -> Instance:
        return self.instance(self.pair.candidate, self.dtype)

    @property
    def oracle(self) -> Instance:
        if self.kind in ("logic", "budget"):
            return self.reference
        return self.instance(self.pair.reference, self.comparison.reference.oracle_dtype)

    def precision_limit(self, size: Distance, reference_error: Distance) -> Limit:
        """The verdict's limit, for any tensor of this run."""
        limit = Rule.precision_limit(size, reference_error, self.rounding)
        wide = self.rounding.itemsize > 2
        return replace(limit, baseline=limit.baseline * ORDER_OF_SUMS) if wide else limit

    def request(self, instance: Instance) -> Request:
        """A cached decode is made on both sides, so that their calls line up."""
        calls = self.trial.calls
        return Request(
            example=self.trial.example,
            weights=self.trial.weights,
            grad=self.grad,
            backward=self.backward,
            call=calls.get(instance.role, calls.get("candidate", call_once)),
            guarded=self.trial.guarded and instance.role == "candidate",
        )

    def run(self, instance: Instance, request: Request | None = None) -> Result:
        self.clock.check()
        return instance.run(request or self.request(instance))

    def results(self, result: Result) -> Results:
        tensors, zero = {}, set()
        for key, t in result.tensors.items():
            if t is None and not (key.kind == "param_grad" and result.has_unmapped_gradients):
                zero.add(key)
            elif t is not None and (self.whole_pass or key.is_gradient == self.backward):
                real = real_part(self.trial.example, key.name, t) if key.kind == "output" else None
                tensors[key] = sketch(t, real)
        return Results(tensors, frozenset(zero))

    def record(
        self, instance: Instance, modules: Mapping[str, nn.Module], **how: Any
    ) -> tuple[ModuleLog, Results]:
        """One run with these modules watched. `how` holds further fields of the `ModuleLog`."""
        log = ModuleLog(
            layout=self.layout,
            backward=self.backward,
            names_from=dict(self.reference.module.named_modules()),
            check=self.clock.check,
            **how,
        )
        with log.active(modules):
            result = self.run(instance)
        return log, self.results(result)

    @cached_property
    def gap(self) -> float:
        """As the check saw it, with nothing watched."""
        sides = (self.comparison.reference, self.comparison.candidate)
        expected, found = (self.results(runs.result(self.grad, self.dtype)) for runs in sides)
        return expected.gap(found)


def first_tensor(value: Any) -> Tensor:
    return next(iter(tree.tensors(value).values()))


def choose_failure(pair: Pair, comparison: Comparison, clock: Clock) -> Failure | None:
    """None if the two sides' tensors do not differ, as when a budget of memory was missed."""
    failure = _classified(Failure(pair=pair, comparison=comparison, kind="no float64", clock=clock))
    if not (failure and failure.backward and failure.kind in ("logic", "no float64")):
        return failure
    # A bias of zeros that is dropped shows only in its gradient. So move it off zero.
    rows, trial = failure.failed_rows, failure.trial
    if not any(row.kind == "param_grad" and len(row.shape) == 1 for row in rows):
        return failure
    weights = {**moved(pair), **trial.weights}
    if not any(row.name in weights.keys() - trial.weights.keys() for row in rows):
        return failure
    trial = replace(trial, weights=weights, probe="diagnosis", label="")
    if failure.kind == "logic":
        forward = replace(failure.on(pair.compare(trial)), stage="forward")
        return forward if forward.gap > LOGIC_LIMIT * _AMPLIFIED else failure
    forward = failure.on(pair.compare(replace(trial, gradients=False)))
    return _classified(replace(forward, stage="forward", in_float32=False)) or failure


def _classified(failure: Failure) -> Failure | None:
    rows, evidence = failure.failed_rows, failure.comparison.evidence
    if rows and is_gradient(rows[0].kind):
        failure = replace(failure, stage="backward")
    elif rows and all(row.no_grad for row in rows):
        failure = replace(failure, stage="no_grad")

    def explains(wider: Failure) -> bool:
        judged = not rows or any(row.question == "logic" for row in rows)
        return judged or wider.gap >= _EXPLAINS * failure.gap

    if failure.pair.rule.budget:
        return replace(failure, kind="budget") if rows else None
    if evidence.logic_refusal:
        wider = replace(failure, in_float32=True)
        if rows and evidence.logic_dtype == torch.float32 and explains(wider):
            return wider
        return failure if rows else None
    wide = replace(failure, kind="logic")
    if wide.gap <= LOGIC_LIMIT or not explains(wide):
        return replace(failure, kind="precision") if rows else None
    forward = replace(wide, stage="forward")
    if wide.backward and (forward.gap > LOGIC_LIMIT or forward.gap * _AMPLIFIED > wide.gap):
        return forward
    return wide
