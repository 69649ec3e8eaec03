"""The results as Markdown."""

from collections.abc import Mapping, Sequence

from benchmarks.detection.tables import share, table
from benchmarks.generated.cases import PEERS, Result
from benchmarks.generated.edits import Fault


def counts(results: Sequence[Result], dtypes: Sequence[str]) -> str:
    def row(name: str, own: Sequence[Result]) -> list[str]:
        counted = [result.dtype for result in own if result.counted]
        numbers = len({result.fault for result in own}), *map(counted.count, dtypes), len(counted)
        return [name, *map(str, numbers)]

    faults = [result for result in results if result.fault]
    names = dict.fromkeys(result.reference for result in results)
    rows = [row(f"`{name}`", [r for r in faults if r.reference == name]) for name in names]
    head = ["Reference", "Edits tried", *dtypes, "Counted"]
    return table(head, [*rows, row(f"All {len(names)}", faults)])


def scores(results: Sequence[Result], dtypes: Sequence[str], faults: Mapping[str, Fault]) -> str:
    results, rows = [result for result in results if result.counted], []
    for tool in ("parity", *PEERS):
        for dtype in (*dtypes, "all"):
            own = [(r.fault, r.verdicts[tool]) for r in results if dtype in (r.dtype, "all")]
            caught = share([verdict == "fail" for fault, verdict in own if fault])
            alarms = share([verdict == "fail" for fault, verdict in own if not fault])
            unclear = sum(verdict not in ("pass", "fail") for _, verdict in own)
            rows.append([tool, dtype, caught, alarms, str(unclear)])
    wrong: dict[str, list[Result]] = {}
    for result in results:
        if result.verdicts["parity"] != ("fail" if result.fault else "pass"):
            wrong.setdefault(result.key[0], []).append(result)
    parts = [table(["Tool", "Dtype", "Caught", "False alarms", "No verdict"], rows)]
    for name, group in wrong.items():
        head = f"Missed {name}\n{faults[name].diff()}" if name in faults else f"Unedited {name}"
        lines = [f"  {r.dtype}: {r.verdicts['parity']}. {r.summary}" for r in group]
        parts.append("\n".join([head, *lines]))
    return "\n\n".join(parts)
