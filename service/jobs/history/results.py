"""A case's result as history keeps it: which case it is, and what its run looked for."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple

from parity.core.settings import canonical
from parity.report.base import Verdict
from parity.spec.schema import Spec

from ..planning import digest

Ending = Literal["fixed", "accepted", "no longer checked"]
Data = Mapping[str, Any]

# Other rounding moves an error by up to about twice. One this many times as large is another fault.
_GROWN = 4
_DEFAULTS = {key: field.default for key, field in Spec.model_fields.items()}
# These do not change what a run looks for or, in the second line, are compared on their own.
_NOT_SETUP = {
    *("schema_version", "name", "accepted", "diagnose", "matrix"),
    *("model", "dtype", "device", "candidate", "checks", "probes", "tolerance"),
}


class Result(NamedTuple):
    #: The job's number, and the case's index in it.
    number: int
    case: int
    history_key: str
    #: The same for one case in every run, wherever it stands among the others: a hash of its
    #: title, model, sides' names, dtype and place in the sweep.
    key: str
    #: A hash of all else in its spec. It tells apart cases of one job that have the same key.
    variant: str
    verdict: str
    module: str | None
    margin: float | None
    #: A hash of what the candidate was run on and compared with.
    setup: str
    #: A hash of the stated tolerance; empty for the automatic one.
    tolerance: str
    #: With spaces between them: its checks, and its probes that had the case's verdict.
    searched: str
    #: Likewise, a hash of each difference that it accepted.
    accepted: str


class Origin(NamedTuple):
    """The part of a job's specs that one case comes from."""

    #: The spec's place in the job.
    position: int
    spec: Data
    candidate: Any


def origins(specs: Sequence[Data]) -> list[Origin]:
    """For each case, by its index. Unlike `expand`, it needs no plug-in and checks nothing."""
    return [
        Origin(position, own, candidate)
        for position, own in enumerate(map(without_defaults, specs))
        for candidate in _candidates(own)
    ]


def without_defaults(spec: Data) -> dict[str, Any]:
    return {k: v for k, v in spec.items() if k not in _DEFAULTS or v != _DEFAULTS[k]}


def _candidates(spec: Data) -> Iterator[Any]:
    matrix = {canonical(key): values for key, values in spec.get("matrix", {}).items()}
    for values in itertools.product(*matrix.values()):
        given = dict(zip(matrix, values, strict=True)).get("candidate", spec.get("candidate"))
        yield from given if isinstance(given, list) else [given]


def result_of(row: Any, outline: Data, origin: Origin, number: int, history_key: str) -> Result:
    """`row` has the case's columns, and `outline` is its report without the tensors."""
    spec, parameters = origin.spec, outline["parameters"]
    title = row.name.partition(f" [{next(iter(parameters))}=")[0] if parameters else row.name
    sweep = {k: v for k, v in parameters.items() if k not in ("spec", "candidate", "dtype")}
    reference, candidate = outline["reference"], outline["candidate"]
    compared = [outline["model"], reference["name"], candidate["name"], reference["dtype"], sweep]
    rest = {key: value for key, value in spec.items() if key not in _NOT_SETUP}
    own = origin.candidate if isinstance(origin.candidate, Mapping) else {}
    limits = [each for each in spec.get("checks") or () if not isinstance(each, str)]
    probes = [probe["name"] for probe in outline["probes"] if probe["status"] == row.verdict]
    accepted = (each for each in outline.get("accepted", ()) if each["status"] == "accepted")
    search = [spec.get(key) for key in ("checks", "probes", "tolerance", "device")]
    device = candidate["device"].partition(":")[0]
    return Result(
        number=number,
        case=row.index,
        history_key=history_key,
        key=_hash(title, compared),
        variant=_hash(rest, origin.candidate, search),
        verdict=row.verdict,
        module=row.module,
        margin=row.margin,
        setup=_hash(compared, rest, own.get("contract"), limits, device),
        tolerance=_hash(spec["tolerance"]) if "tolerance" in spec else "",
        searched=" ".join([*outline["checks"], *probes]),
        accepted=" ".join(_hash(each["difference"]) for each in accepted),
    )


def _hash(*parts: object) -> str:
    return digest(parts)[:16]


def shared_keys(results: Iterable[Result]) -> set[tuple[str, str]]:
    """The keys that several cases of one job have. Under any other, a new variant is an edit."""
    seen: dict[tuple[int, str, str], str] = {}
    return {
        (each.history_key, each.key)
        for each in results
        if seen.setdefault((each.number, each.history_key, each.key), each.variant) != each.variant
    }


def ending(failure: Result, passing: Result) -> Ending:
    """Why a case that failed passes now."""
    if (
        passing.setup != failure.setup
        or passing.tolerance not in ("", failure.tolerance)
        or set(failure.searched.split()) - set(passing.searched.split())
    ):
        return "no longer checked"
    return "accepted" if set(passing.accepted.split()) - set(failure.accepted.split()) else "fixed"


def mends(failure: Result, later: Result) -> bool:
    return later.verdict == Verdict.PASS and ending(failure, later) != "no longer checked"


def is_same_fault(earlier: Result, later: Result) -> bool:
    """At the same module, and about as large."""
    # A failure that is not about a tensor's values has a margin below 1.
    grown = (later.margin or 0) > _GROWN * max(1.0, earlier.margin or math.inf)
    return earlier.module == later.module and not grown
