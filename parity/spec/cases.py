"""Expands specs into cases, and checks every name and setting in them."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parity.core.descriptors import Family
from parity.core.errors import SpecError, unknown_name
from parity.core.settings import canonical, validate
from parity.spec.agreement import check_inputs
from parity.spec.resolve import (
    ResolvedSide,
    resolve_checks,
    resolve_config,
    resolve_family,
    resolve_probes,
    resolve_side,
)
from parity.spec.schema import Side, Spec, check_entries

# The largest sweep that we know of in use has 144 cases; a report of this many is about 100 MB.
MAX_CASES = 5000


@dataclass(frozen=True, kw_only=True)
class Case:
    """One reference against one candidate, on one combination of a spec's matrix."""

    #: Its place in the job.
    index: int
    #: Cases of one group differ only in the candidate, and share the reference's runs.
    group: int
    #: The spec of this case alone: no matrix, one candidate.
    spec: Spec
    #: The matrix values and candidate that distinguish it from the job's other cases.
    parameters: Mapping[str, Any]
    family: Family
    #: Instances of the family's `config` and `inputs` settings.
    config: Any
    inputs: Any
    reference: ResolvedSide
    candidate: ResolvedSide
    #: Each check's settings, by its name.
    checks: Mapping[str, Any]
    probes: tuple[str, ...]

    @property
    def name(self) -> str:
        varied = ", ".join(f"{key}={value}" for key, value in self.parameters.items())
        title = self.spec.name or self.spec.model_name
        return f"{title} [{varied}]" if varied else title

    @property
    def devices(self) -> tuple[str, str]:
        """The reference's and the candidate's device, as the spec names them. May be `auto`."""
        default = self.spec.device
        return self.reference.spec.device or default, self.candidate.spec.device or default

    @property
    def estimated_bytes(self) -> int:
        """Roughly the most memory that its tensors take; 0 if the family cannot tell."""
        # Values and gradients, for two sides in float32 and for one at a time in float64.
        return self.family.elements(self.config, self.inputs) * 2 * (4 + 4 + 8 + 8)


def expand(specs: Sequence[Spec], only: Collection[int] | None = None) -> list[Case]:
    """A job's cases, in order: all of them, or those whose index is in `only`. Raises `SpecError`
    if one is invalid."""
    count = sum(len(s.candidates) * math.prod(map(len, s.matrix.values())) for s in specs)
    if count > MAX_CASES:
        raise SpecError.at(
            "matrix", f"The job has {count:,} cases; the limit is {MAX_CASES:,}. Split it."
        )
    cases: list[Case] = []
    groups: dict[str, int] = {}
    indices = itertools.count()
    wanted = None if only is None else frozenset(only)
    for number, spec in enumerate(specs):
        try:
            for index, single, parameters in _combinations(spec, indices, wanted):
                if len(specs) > 1 and not spec.name:
                    parameters = {"spec": number + 1, **parameters}
                cases.append(_resolve(single, index, groups, parameters))
                if len(cases) > MAX_CASES:  # A matrix may itself hold lists of candidates.
                    raise SpecError.at("matrix", f"The job is over the limit of {MAX_CASES} cases.")
        except SpecError as error:
            raise (error.within(f"[{number}]") if len(specs) > 1 else error) from None
    return cases


def changed(spec: Spec, changes: Mapping[str, Any]) -> Spec:
    """`spec` without its matrix, and with values set at dotted keys."""
    data = spec.model_dump(mode="json", exclude_unset=True, exclude={"matrix"})
    # Set shorter paths first, so that `candidate` does not overwrite `candidate.block`.
    for key in sorted(changes, key=lambda key: key.count(".")):
        head, *rest = key.split(".")
        field = canonical(head).replace("-", "_")
        if field not in Spec.model_fields or field == "matrix":
            known = set(Spec.model_fields) - {"matrix"}
            raise SpecError.at(
                f"matrix.{key}",
                f"{unknown_name('key', head, known)} Nested keys take a dot: inputs.seq_len.",
            )
        data[field] = _set(data.get(field), rest, copy.deepcopy(changes[key]), field)
    return validate(Spec, data)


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


def _combinations(
    spec: Spec, indices: Iterator[int], wanted: frozenset[int] | None
) -> Iterator[tuple[int, Spec, dict[str, Any]]]:
    """Yield each wanted case's index, spec and parameters. Other cases are counted but not built,
    so that a worker with a few cases of a large sweep does not pay for all of them."""
    varies = any(canonical(key) == "candidate" for key in spec.matrix)
    for values in itertools.product(*spec.matrix.values()):
        parameters = dict(zip(spec.matrix, values, strict=True))
        combined = changed(spec, parameters) if varies else spec
        numbers = [next(indices) for _ in combined.candidates]
        if wanted is not None and wanted.isdisjoint(numbers):
            continue
        combined = changed(spec, parameters) if parameters and not varies else combined
        labels = _labels(combined.candidates)
        for label, index, side in zip(labels, numbers, combined.candidates, strict=True):
            if wanted is not None and index not in wanted:
                continue
            single = combined.model_copy(update={"candidate": side})
            if len(labels) == 1 and "candidate" not in parameters:
                yield index, single, parameters
            else:
                yield index, single, {**parameters, "candidate": label}


def _settings(side: Side) -> dict[str, Any]:
    data = side.model_dump(mode="json", exclude_unset=True, exclude={"name"})
    return {**data.pop("config", {}), **data.pop("options", {}), **data}


def _labels(sides: Sequence[Side]) -> list[str]:
    """Variants of one implementation go by the settings in which they differ."""
    labels, settings = [], [_settings(side) for side in sides] if sides[1:] else [{}]
    for side, own in zip(sides, settings, strict=True):
        alike = [each for s, each in zip(sides, settings, strict=True) if s.label == side.label]
        differing = [f"{k}={v}" for k, v in own.items() if any(each.get(k) != v for each in alike)]
        labels.append(f"{side.label} ({' '.join(differing)})" if differing else side.label)
    repeated = {label for label, count in Counter(labels).items() if count > 1}
    return [f"{label} #{at}" if label in repeated else label for at, label in enumerate(labels, 1)]


def _resolve(spec: Spec, index: int, groups: dict[str, int], parameters: Mapping[str, Any]) -> Case:
    family = resolve_family(spec)
    config = resolve_config(family, spec, {}, "config")
    reference = resolve_side(family, spec, spec.reference, "reference")
    candidate = resolve_side(family, spec, spec.candidates[0], "candidate")
    if working_dtype := candidate.implementation.working_dtype:
        spec = changed(spec, {"dtype": working_dtype(candidate.options)})
    check_inputs(family, spec, config, inputs := validate(family.inputs, spec.inputs, "inputs"))
    shared = spec.model_dump_json(exclude={"candidate", "name"})
    return Case(
        index=index,
        group=groups.setdefault(shared, len(groups)),
        spec=spec,
        parameters=parameters,
        family=family,
        config=config,
        inputs=inputs,
        reference=reference,
        candidate=candidate,
        checks=resolve_checks(spec, family.checks, (reference, candidate)),
        probes=resolve_probes(spec),
    )
