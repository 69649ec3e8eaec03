"""Each tool's verdict on the counted faults of one reference, and on its unedited code."""

import copy
import signal
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field

import torch

import parity
from benchmarks.detection import peers
from benchmarks.generated.counting import Subject
from benchmarks.generated.edits import Fault, Source
from benchmarks.generated.kernels import cast, with_forward

PEERS = {"`assert_close`": peers.assert_close, "dynamo's `same`": peers.dynamo_same}
#: Of processor time, for an edit that never ends. A case usually takes about a second.
SECONDS = 60


@dataclass(frozen=True)
class Result:
    reference: str
    #: None for the unedited code.
    fault: str | None
    dtype: str
    counted: bool
    verdicts: dict[str, str] = field(default_factory=dict)
    summary: str = ""
    seconds: float = 0.0

    @property
    def key(self) -> tuple[str, str]:
        return self.fault or self.reference, self.dtype


class Overtime(BaseException):
    """Not an Exception, which the code under the limit would catch."""


@contextmanager
def time_limit(seconds: float) -> Iterator[None]:
    def stop(*_: object) -> None:
        raise Overtime(f"no end after {seconds} s")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


def _peers(subject: Subject, fault: Fault | None) -> dict[str, str]:
    got = subject.run(subject.kernel(fault), subject.ordinary)
    exact = subject.exact(subject.unedited, subject.ordinary)
    rows = [
        peers.Tensors(ours, *others, subject.dtype if ours.is_floating_point() else ours.dtype)
        for ours, *others in zip(got.tensors, subject.expected.tensors, exact.tensors, strict=True)
    ]
    return {name: "pass" if all(map(rule, rows)) else "fail" for name, rule in PEERS.items()}


def _parity(subject: Subject, fault: Fault | None) -> tuple[str, str]:
    sides = subject.real, subject.kernel(fault)
    if subject.module:
        sides = copy.deepcopy(subject.module), with_forward(subject.module, sides[1])
    _, args, kwargs = cast(subject.ordinary, subject.dtype)
    try:
        with time_limit(SECONDS):
            report = parity.compare(*sides, args, kwargs, diagnose=False)
    except (Exception, Overtime) as error:
        return "error", f"compare raised {error!r}"
    return str(report.verdict), report.summary


def _case(subject: Subject, fault: Fault | None, dtype: str, judge: bool) -> Result:
    name, counted = subject.source.reference.name, fault is None
    with suppress(Overtime), time_limit(SECONDS):
        counted = fault is None or subject.counts(fault)
    head = name, fault.id if fault else None, dtype, counted
    if not (counted and judge):
        return Result(*head)
    start = time.process_time()
    verdict, summary = _parity(subject, fault)
    seconds = round(time.process_time() - start, 2)
    return Result(*head, {"parity": verdict, **_peers(subject, fault)}, summary, seconds)


def results_of(
    source: Source,
    faults: Sequence[Fault],
    dtypes: Sequence[str],
    quota: int,
    known: Mapping[tuple[str, str], Result],
    judge: bool = True,
) -> Iterator[Result]:
    """The sound case, and then the faults in order, until `quota` have counted in some dtype."""
    subjects = {dtype: Subject(source, getattr(torch, dtype)) for dtype in dtypes}
    for subject in subjects.values():
        subject.verify()
    for fault in (None, *faults):
        counted = False
        for dtype, subject in subjects.items():
            key = fault.id if fault else source.reference.name, dtype
            result = known.get(key) or _case(subject, fault, dtype, judge)
            counted |= result.counted
            yield result
        quota -= counted and fault is not None
        if quota == 0:
            return
