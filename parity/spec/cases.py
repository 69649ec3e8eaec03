"""Expands specs into cases, and checks every name and setting in them."""

import itertools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any, TypeVar

from parity.core.descriptors import Family
from parity.core.errors import SpecError
from parity.core.settings import validate
from parity.spec.matrix import Workload, changed, combinations
from parity.spec.resolve import (
    ResolvedSide,
    check_inputs,
    resolve_checks,
    resolve_config,
    resolve_family,
    resolve_probes,
    resolve_side,
)
from parity.spec.schema import MAX_CASES, Side, Spec

Made = TypeVar("Made")
# Left out of the cache keys below, since they may be large or differ from case to case.
_APART = {"config", "inputs", "candidate", "name", "seed"}
# No machine has this much. Larger figures cannot be written as floats.
_MOST_BYTES = 2**62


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

    @cached_property
    def estimated_bytes(self) -> int:
        """Roughly the most memory that its tensors take; 0 if the family cannot tell."""
        # Values and gradients, for two sides in float32 and for one at a time in float64.
        return min(
            self.family.elements(self.config, self.inputs) * 2 * (4 + 4 + 8 + 8), _MOST_BYTES
        )


def count_cases(spec: Spec) -> int:
    return len(spec.candidates) * math.prod(map(len, spec.matrix.values()))


def check_count(count: int) -> None:
    if count > MAX_CASES:
        stated = f"{count:,}" if count < 10**12 else "over a trillion"
        message = f"The job has {stated} cases; the limit is {MAX_CASES:,}. Split it."
        raise SpecError.at("matrix", message)


def expand(specs: Sequence[Spec], only: Collection[int] | None = None) -> list[Case]:
    """A job's cases, in order: all of them, or those whose index is in `only`. Raises `SpecError`
    if one is invalid."""
    check_count(sum(map(count_cases, specs)))
    cases: list[Case] = []
    resolver = _Resolver()
    indices = itertools.count()
    wanted = None if only is None else frozenset(only)
    for number, spec in enumerate(specs):
        try:
            for index, single, parameters in combinations(spec, indices, wanted, resolver.workload):
                if len(specs) > 1 and not spec.name:
                    parameters = {"spec": number + 1, **parameters}
                cases.append(resolver.case(single, index, parameters))
                check_count(len(cases))  # A matrix may itself hold lists of candidates.
        except SpecError as error:
            raise (error.within(f"[{number}]") if len(specs) > 1 else error) from None
    return cases


class _Resolver:
    """Checks each part of a spec once, however many cases share it."""

    def __init__(self) -> None:
        self.workload = Workload()
        self._groups: dict[object, int] = {}
        # Keyed by the ids of the sources. Each entry holds its sources, so no id is reused.
        self._made: dict[object, tuple[Any, object]] = {}

    def _once(self, make: Callable[[], Made], label: object, *sources: object) -> Made:
        if (key := (label, *map(id, sources))) not in self._made:
            self._made[key] = make(), sources
        made: Made = self._made[key][0]
        return made

    def config(self, family: Family, spec: Spec, overrides: Mapping[str, Any], field: str) -> Any:
        def make() -> Any:
            if overrides:
                self.workload.add(spec.config)
            return resolve_config(family, spec, overrides, field)

        label = family.name, bool(spec.pretrained)
        return self._once(make, label, spec.config or None, overrides or None)

    def case(self, spec: Spec, index: int, parameters: Mapping[str, Any]) -> Case:
        side, config, inputs = spec.candidates[0], spec.config or None, spec.inputs or None
        shared = spec.model_dump_json(exclude=_APART, exclude_unset=True)
        self.workload.add([parameters, shared, self._text(side)])
        family = resolve_family(spec)

        def resolved(side: Side, role: str) -> ResolvedSide:
            make = partial(resolve_side, family, spec, side, role, self.config)
            return self._once(make, (role, shared), side, config if side.config else None)

        settings = self.config(family, spec, {}, "config")
        sides = resolved(spec.reference, "reference"), resolved(side, "candidate")
        if working_dtype := sides[1].implementation.working_dtype:
            spec = changed(spec, {"dtype": working_dtype(sides[1].options)})
        read_inputs = partial(validate, family.inputs, spec.inputs, "inputs")
        given = self._once(read_inputs, ("inputs", family.name), inputs)
        check_inputs(family, spec, settings, given, {})
        whole = self._once(lambda: spec.model_dump_json(exclude=_APART), (shared, spec.dtype))
        group = whole, spec.seed, self._text(config), self._text(inputs)
        checks = partial(resolve_checks, spec, family.checks, sides)
        return Case(
            index=index,
            group=self._groups.setdefault(group, len(self._groups)),
            spec=spec,
            parameters=parameters,
            family=family,
            config=settings,
            inputs=given,
            reference=sides[0],
            candidate=sides[1],
            checks=self._once(checks, "checks", *sides),
            probes=self._once(partial(resolve_probes, spec), ("probes", shared)),
        )

    def _text(self, part: Side | Mapping[str, Any] | None) -> str:
        def make() -> str:
            return (
                part.model_dump_json(exclude_unset=True)
                if isinstance(part, Side)
                else json.dumps(part)
            )

        return self._once(make, "text", part)
