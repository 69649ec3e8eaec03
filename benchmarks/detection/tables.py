"""The results as Markdown."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from benchmarks.detection.catalogue import CATALOGUE
from benchmarks.detection.entries import DTYPES
from benchmarks.detection.results import PEERS, Result

_OURS = {
    "float64": "**parity**",
    "no-float64": "**parity**, candidate refuses float64",
    "own-dtype": "**parity**, candidate runs in one dtype only",
    "float64-no-probes": "parity without probes",
    "own-dtype-no-probes": "parity without probes, one dtype only",
    "float64-crossed": "parity, beside a sound rewrite",
    "own-dtype-crossed": "parity, beside a sound rewrite, one dtype only",
}
# A sound rewrite this close to the limit would pass it on some other seed. Below 0.8, a margin may
# only mean that the noise was not measured in full.
NEAR_MISS = 0.85


def render(results: Sequence[Result]) -> str:
    entries = [CATALOGUE[name] for name in {result.task.name for result in results}]
    faults = sum(entry.kind is not None for entry in entries)
    seeds = ", ".join(map(str, sorted({result.task.seed for result in results})))
    parts = [f"{faults} faults and {len(entries) - faults} sound rewrites; seeds {seeds}."]
    parts += _scores(results) + _crossed(results)
    ours = [r for r in results if r.task.condition != PEERS]
    # Without probes, most faults that need a trigger are missed by design.
    ours = [r for r in ours if not (_is_fault(r) and r.task.condition.endswith("no-probes"))]
    wrong = [result for result in ours if not result.is_right(result.task.condition)]
    parts += ["### Faults that parity missed", _listed(r for r in wrong if _is_fault(r))]
    parts += ["### Sound rewrites that did not pass", _listed(r for r in wrong if not _is_fault(r))]
    parts += [f"### Sound rewrites that passed above {NEAR_MISS} of the limit", _near(ours)]
    return "\n\n".join(parts)


def _is_fault(result: Result) -> bool:
    return CATALOGUE[result.task.name].kind is not None


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    body = [f"| {' | '.join(row)} |" for row in rows]
    return (
        "\n".join([f"| {' | '.join(head)} |", "|---" * len(head) + "|", *body]) if body else "None."
    )


def share(flags: Sequence[bool]) -> str:
    return f"{sum(flags)} / {len(flags)} ({sum(flags) / len(flags):.1%})" if flags else "-"


def _scores(results: Sequence[Result]) -> list[str]:
    by_judge = defaultdict(list)
    for result in results:
        for judge in result.verdicts:
            by_judge[judge].append(result)
    dtypes = [dtype for dtype in DTYPES if any(r.task.dtype == dtype for r in results)]
    columns = {dtype: [dtype] for dtype in dtypes} | ({"all": dtypes} if len(dtypes) > 1 else {})
    rows, unclear = [], []
    for judge, own in by_judge.items():
        faults, sound = [r for r in own if _is_fault(r)], [r for r in own if not _is_fault(r)]
        caught = [
            [r.is_right(judge) for r in faults if r.task.dtype in column]
            for column in columns.values()
        ]
        alarms = [r.verdicts[judge] == "fail" for r in sound]
        rows.append([_OURS.get(judge, judge), *map(share, (*caught, alarms))])
        unclear += [
            r.verdicts[judge]
            for r in own
            if r.verdicts[judge] not in ("pass", "fail") and not r.is_right(judge)
        ]
    head = ["Rule", *(f"Caught, {name}" for name in columns), "False alarms"]
    counts = Counter(unclear)
    return [
        table(head, rows),
        f"Neither caught nor passed: {counts['inconclusive']} `inconclusive`, "
        f"{counts['error']} `error`.",
    ]


def _crossed(results: Sequence[Result]) -> list[str]:
    """The faults that were put beside a sound rewrite, and the same faults alone."""
    by_task, rows = {result.task: result for result in results if _is_fault(result)}, []
    for base in ("float64", "own-dtype"):
        pairs = [
            (alone.is_right(base), result.is_right(task.condition))
            for task, result in by_task.items()
            if task.condition == f"{base}-crossed"
            and (alone := by_task.get(task._replace(condition=base)))
        ]
        rows += [[_OURS[base], *map(share, zip(*pairs, strict=True))]] if pairs else []
    return [table(["The same faults", "Alone", "Beside a sound rewrite"], rows)] if rows else []


def _listed(results: Iterable[Result]) -> str:
    """A row for each entry, with the number of seeds for each condition and dtype."""
    found: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for result in results:
        name, dtype, _, condition = result.task
        verdict = result.verdicts[condition]
        found[name][condition][dtype if verdict in ("pass", "fail") else f"{dtype} {verdict}"] += 1
    conditions = [c for c in _OURS if any(c in each for each in found.values())]
    rows = (
        [
            f"`{name}`",
            CATALOGUE[name].summary,
            *(", ".join(f"{k} x{n}" for k, n in found[name][c].items()) for c in conditions),
        ]
        for name in CATALOGUE
        if name in found
    )
    return table(["Entry", "What it does", *(f"Seeds, under `{c}`" for c in conditions)], rows)


def _near(results: Iterable[Result]) -> str:
    worst: dict[tuple[str, str], float] = defaultdict(float)
    for result in results:
        if not _is_fault(result) and result.is_right(result.task.condition):
            key = result.task.name, result.task.dtype
            worst[key] = max(worst[key], result.margin or 0.0)
    rows = ([f"`{n}`", d, f"{m:.2f}"] for (n, d), m in sorted(worst.items()) if m > NEAR_MISS)
    return table(["Entry", "Dtype", "Largest error / limit"], rows)
