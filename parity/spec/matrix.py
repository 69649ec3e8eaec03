"""Sets a matrix's values in a spec. Cases share every part that their values leave alone."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from pydantic_core import to_json

from parity.core.errors import SpecError, shown, unknown_name
from parity.core.settings import canonical, validate
from parity.spec.reader import MAX_DEPTH
from parity.spec.schema import Side, Spec, check_entries

# About a second of checking. 5,000 small cases take a quarter, and each variant of a config.json
# with 21,000 class labels a seventh.
_MOST_BYTES = 12 * 2**20
# Checking one value takes as long as this many bytes of text.
_BYTES_PER_VALUE = 20
# A KernelBench task has other defaults for these.
_WITH_MODEL = ("model", "mode", "checks")


class Workload:
    """Bounds the work of checking a job, since a matrix multiplies the size of its spec."""

    def __init__(self) -> None:
        self._bytes = 0

    def add(self, data: object) -> None:
        text = to_json(data, fallback=str)
        self._bytes += len(text) + _BYTES_PER_VALUE * text.count(b",")
        if self._bytes > _MOST_BYTES:
            raise SpecError.at(
                "matrix",
                f"Its cases' settings add up to over {_MOST_BYTES // 2**20} MiB. Split the job, or "
                "shorten what differs between cases, such as a config's list of labels.",
            )


def changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """`spec` without its matrix, and with values set at dotted keys."""
    return _with(spec, _changed_fields(spec, changes))


def _field_of(key: str) -> str:
    head = key.partition(".")[0]
    field = canonical(head).replace("-", "_")
    if key.count(".") > MAX_DEPTH:
        raise SpecError.at("matrix", f"{shown(key)} nests deeper than {MAX_DEPTH} levels.")
    if field not in Spec.model_fields or field == "matrix":
        known = set(Spec.model_fields) - {"matrix"}
        raise SpecError.at(
            f"matrix.{key}",
            f"{unknown_name('key', head, known)} Nested keys take a dot: inputs.seq_len.",
        )
    return field


def _changed_fields(
    spec: Spec, changes: Mapping[str, Any], workload: Workload | None = None
) -> dict[str, Any]:
    fields = set(map(_field_of, changes))
    fields.update(_WITH_MODEL if "model" in fields else ())
    data = spec.model_dump(mode="json", exclude_unset=True, include={"model", *fields})
    # Set shorter paths first, so that `candidate` does not overwrite `candidate.block`.
    for key in sorted(changes, key=lambda key: key.count(".")):
        field = _field_of(key)
        data[field] = _set(data.get(field), key.split(".")[1:], changes[key], field)
        if workload:
            workload.add(data[field])
    part = validate(Spec, data)
    return {field: getattr(part, field) for field in fields & part.model_fields_set}


def _with(spec: Spec, fields: Mapping[str, Any]) -> Spec:
    copy = spec.model_copy(update={**fields, "matrix": {}})
    copy.model_fields_set.remove("matrix")
    return copy


def _set(holder: Any, path: list[str], value: Any, field: str) -> Any:
    if not path:
        return value
    if field in ("reference", "candidate"):
        if isinstance(holder, list):
            return [_set(side, path, value, field) for side in holder]
        holder = Side.prepare(holder)
        path = path if canonical(path[0]) in Side.model_fields else ["options", *path]
    elif field == "checks" and isinstance(holder, list):
        holder = dict(check_entries(holder))
    holder = holder if isinstance(holder, dict) else {}
    return {**holder, path[0]: _set(holder.get(path[0]), path[1:], value, "")}


def combinations(
    spec: Spec, indices: Iterator[int], wanted: frozenset[int] | None, workload: Workload
) -> Iterator[tuple[int, Spec, dict[str, Any]]]:
    """Yield each wanted case's index, spec and parameters. Other cases are counted but not built,
    so that a worker with a few cases of a large sweep does not pay for all of them."""
    axes: dict[str, list[str]] = defaultdict(list)
    for key in spec.matrix:
        axes["model" if (field := _field_of(key)) in _WITH_MODEL else field].append(key)
    made: dict[object, dict[str, Any]] = {}

    def fields(part: str, chosen: Mapping[str, int]) -> dict[str, Any]:
        if (key := (part, *(chosen[axis] for axis in axes[part]))) not in made:
            values = {axis: spec.matrix[axis][chosen[axis]] for axis in axes[part]}
            made[key] = _changed_fields(spec, values, workload)
        return made[key]

    for places in itertools.product(*(range(len(values)) for values in spec.matrix.values())):
        chosen = dict(zip(spec.matrix, places, strict=True))
        given = fields("candidate", chosen)["candidate"] if "candidate" in axes else spec.candidate
        sides = given if isinstance(given, list) else [given]
        numbers = [next(indices) for _ in sides]
        if wanted is not None and wanted.isdisjoint(numbers):
            continue
        parameters = {axis: spec.matrix[axis][at] for axis, at in chosen.items()}
        changes = {field: value for part in axes for field, value in fields(part, chosen).items()}
        labels = _labels(sides) if sides[1:] or "candidate" in parameters else [None]
        for label, index, side in zip(labels, numbers, sides, strict=True):
            if wanted is None or index in wanted:
                named = {"candidate": label} if label else {}
                yield index, _with(spec, changes | {"candidate": side}), parameters | named


def _settings(side: Side) -> dict[str, Any]:
    data = side.model_dump(mode="json", exclude_unset=True, exclude={"name"})
    return {**data.pop("config", {}), **data.pop("options", {}), **data}


def _labels(sides: Sequence[Side]) -> list[str]:
    """Variants of one implementation go by the settings in which they differ."""
    labels = [side.label for side in sides]
    settings = [[f"{key}={value}" for key, value in _settings(side).items()] for side in sides]
    variants = Counter(labels)
    shared = Counter(
        (name, each) for name, own in zip(labels, settings, strict=True) for each in own
    )
    for at, name in enumerate(labels):
        differing = [each for each in settings[at] if shared[name, each] < variants[name]]
        labels[at] = f"{name} ({' '.join(differing)})" if differing else name
    repeated = {label for label, count in Counter(labels).items() if count > 1}
    return [f"{label} #{at}" if label in repeated else label for at, label in enumerate(labels, 1)]
