"""Plots of error divided by limit: by module, by tensor, by training step and by run."""

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from parity.report.diagnosis import Diagnosis, ModuleError
from parity.report.figures import plural
from parity.report.measurements import Training
from parity.report.mismatch import tensor_title
from parity.report.tensors import TensorRow

from ...jobs.history.branch import Run
from ..wording import KINDS, times
from .plot import Mark, Plot, RatioAxis, Tick, few_ticks, spread, verdict_of, worst_of_bins

_HEIGHT, _SMALL_HEIGHT = 190, 150
# The least share of the width, in percent, that holds a section's name on a phone.
_LABELLED = 24


def is_culprit(diagnosis: Diagnosis, call: ModuleError) -> bool:
    return call.name == diagnosis.module and diagnosis.stage in (None, call.stage)


def module_profile(diagnosis: Diagnosis) -> Plot:
    calls, count = diagnosis.modules, len(diagnosis.modules)
    axis = RatioAxis((r for call in calls for r in (call.ratio, call.own_ratio)), _HEIGHT)
    blamed = [at for at, call in enumerate(calls) if is_culprit(diagnosis, call)]
    # A module may be called several times, and go wrong only in a later call.
    blamed = sorted(blamed, key=lambda at: verdict_of(calls[at].ratio) != "fail")[:1]
    line, own = [], []
    for at in sorted({*worst_of_bins(calls, lambda call: call.ratio), *blamed}):
        call, x = calls[at], spread(at, count)
        title = f"{call.name or 'the whole model'} ({call.stage}): {times(call.ratio)}"
        if call.own_ratio is not None:
            title += f"; {times(call.own_ratio)} on the reference's inputs"
            if verdict_of(call.ratio) != verdict_of(call.own_ratio):
                own.append(Mark(x, axis.y(call.own_ratio), "own", title))
        line.append(Mark(x, axis.y(call.ratio), verdict_of(call.ratio), title))
    start = f"; it starts at {diagnosis.module}" if diagnosis.module else ""
    return Plot(
        label=f"Error divided by limit for {plural(count, 'module call')}{start}",
        height=_HEIGHT,
        y_ticks=axis.ticks,
        x_ticks=_sections([call.stage for call in calls]),
        marks=own + line,
        lines={"trace": line},
        flags=[Tick(spread(at, count), calls[at].name or "the whole model") for at in blamed],
        limit=axis.y(1),
    )


def tensor_profile(rows: Sequence[TensorRow], link: Callable[[int], str | None]) -> Plot:
    axis = RatioAxis((row.ratio for row in rows), _HEIGHT)
    kinds = list(dict.fromkeys(row.kind for row in rows))
    ordered = sorted(enumerate(rows), key=lambda entry: kinds.index(entry[1].kind))
    marks = []
    for at in worst_of_bins(ordered, lambda entry: entry[1].ratio):
        number, row = ordered[at]
        title = f"{tensor_title(row)}: {times(row.ratio)}"
        x = spread(at, len(rows))
        marks.append(Mark(x, axis.y(row.ratio), row.verdict, title, link(number)))
    failed = sum(row.verdict == "fail" for row in rows)
    return Plot(
        label=f"Error divided by limit for {plural(len(rows), 'tensor')}; {failed or 'none'} over",
        height=_HEIGHT,
        y_ticks=axis.ticks,
        x_ticks=_sections([f"{KINDS.get(row.kind, row.kind)}s" for _, row in ordered]),
        marks=marks,
        limit=axis.y(1),
    )


def step_errors(training: Training) -> Plot:
    steps, first = training.steps, training.first_failing_step
    axis = RatioAxis((step.ratio for step in steps), _SMALL_HEIGHT)
    marks = []
    for at in worst_of_bins(steps, lambda step: step.ratio):
        ratio = steps[at].ratio
        title = f"step {steps[at].step}: {times(ratio)}"
        marks.append(Mark(spread(at, len(steps)), axis.y(ratio), verdict_of(ratio), title))
    return Plot(
        label="The worst error divided by limit at each training step",
        height=_SMALL_HEIGHT,
        y_ticks=axis.ticks,
        x_ticks=few_ticks([str(step.step) for step in steps]),
        marks=marks,
        lines={"trace": marks},
        flags=[
            Tick(spread(at, len(steps)), f"first fails at step {first}")
            for at, step in enumerate(steps)
            if step.step == first
        ],
        limit=axis.y(1),
    )


def trend(
    runs: Sequence[Run], flagged: Mapping[str, str], link: Callable[[Run], str], branch: str | None
) -> Plot:
    """`runs` are finished, oldest first; the line joins those on `branch`. A run that measured
    nothing is drawn at the bottom."""
    axis = RatioAxis((run.margin for run in runs), _HEIGHT)
    marks = []
    for at, run in enumerate(runs):
        commit = f" at {run.commit[:8]}" if run.commit else ""
        commit += f" on {run.branch}" if run.branch else ""
        measured = "nothing measured" if run.margin is None else times(run.margin)
        title = f"#{run.number}{commit}: {run.verdict}, {measured}"
        kind = run.verdict or run.state
        marks.append(Mark(spread(at, len(runs)), axis.y(run.margin), kind, title, link(run)))
    placed = list(zip(runs, marks, strict=True))
    return Plot(
        label=f"The largest error divided by limit in each of {plural(len(runs), 'run')}",
        height=_HEIGHT,
        y_ticks=axis.ticks,
        x_ticks=few_ticks([f"#{run.number}" for run in runs], 5),
        marks=marks,
        lines={
            "trace": [
                mark for run, mark in placed if run.margin is not None and run.branch == branch
            ]
        },
        flags=[Tick(mark.x, flagged[run.id]) for run, mark in placed if run.id in flagged],
        limit=axis.y(1),
    )


def _sections(names: Sequence[str]) -> list[Tick]:
    """A label under each stretch of one name that has room for it."""
    ticks, start = [], 0
    for name, members in groupby(names):
        length = len(list(members))
        if 100 * length / len(names) >= _LABELLED:
            ticks.append(Tick(spread(start + (length - 1) / 2, len(names)), name))
        start += length
    return ticks
