"""Checks that a contract speaks of this case, and names a setting that would explain a failure."""

import re
from collections.abc import Collection, Iterator
from dataclasses import replace
from fnmatch import fnmatchcase

import torch

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair, shapes_of
from parity.comparison.quantised import quantisable
from parity.comparison.reuse import ReferenceReuse
from parity.comparison.runs import Runs
from parity.comparison.trial import Trial
from parity.core.errors import SpecError, unknown_name
from parity.report.base import Verdict
from parity.sides import tree
from parity.spec.contract import UPSTREAM, is_under, line_to_add

SHAPE_PROBES = ("lengths", "widths")
_QUANTISING = re.compile(r"quantiz|_int_mm|_scaled_mm|int[48]pack|aten::round")


def check_contract(pair: Pair) -> None:
    contract, shapes = pair.candidate.contract, shapes_of(pair.example)
    _check_names(pair, "overwrites", "input", contract.overwrites, [*shapes, UPSTREAM])
    _check_names(
        pair,
        "shapes",
        "input",
        contract.shapes if isinstance(contract.shapes, dict) else (),
        shapes,
    )
    if objection := contract.objection(shapes, shapes):
        sizes = ", ".join(f"{name} {list(shape)}" for name, shape in shapes.items())
        message = f"The inputs ({sizes}) do not fit: {objection}. Change either."
        raise SpecError.at(_field(pair, "shapes"), message)
    if contract.omits or contract.detaches:
        given = pair.original.reference.result(False)
        names = [*given.outputs, *given.others, *given.objects, *given.of_kind("cache")]
        _check_names(pair, "omits", "output", contract.omits, names)
        _check_names(pair, "detaches", "output", contract.detaches, names)
    for pattern in contract.quantizes:
        known = quantisable(pair.reference, pair.example)
        if not any(fnmatchcase(name, pattern) for name in known):
            message = unknown_name("argument or weight", pattern, known)
            raise SpecError.at(_field(pair, "quantizes"), message)
    if contract.outputs and not pair.candidate.abilities.parts:
        message = "Only a Python function or module can be given such arguments. Remove this."
        raise SpecError.at(_field(pair, "outputs"), message)


def with_results_in_arguments(pair: Pair) -> Pair:
    """Where the reference returns nothing, what it writes to its arguments is its result."""
    given = pair.original.reference.result(False)
    if given.outputs or given.others or not given.changed_inputs or pair.example.results:
        return pair
    example = replace(pair.example, results=tuple(given.changed_inputs))
    candidate = pair.candidate
    if candidate.contract.outputs:
        candidate = replace(
            candidate, contract=candidate.contract.model_copy(update={"outputs": []})
        )
    return replace(pair, example=example, candidate=candidate, reuse=ReferenceReuse())


def find_detached_outputs(pair: Pair, outcome: Outcome) -> None:
    """If gradients differ only because the candidate detaches some outputs, say that instead."""
    if outcome.failure is not pair.original or not pair.original.candidate.backward:
        return
    expected, found = pair.original.reference.result(True), pair.original.candidate.result(True)
    names = [n for n in found.detached if n in expected.outputs and n not in expected.detached]
    if not names or len(found.detached) == len(found.outputs):
        return
    if not pair.compare(
        Trial(example=replace(pair.example, omitted=tuple(names))), anew=True
    ).failed:
        message = (
            f"it detaches {', '.join(names)}, which has a gradient in the reference; "
            f"{line_to_add('detaches', [*pair.candidate.contract.detaches, *names])}"
        )
        outcome.failure, outcome.rows = None, [r for r in outcome.rows if r.verdict == Verdict.PASS]
        outcome.find("gradients", Verdict.FAIL, message)


def contract_advice(outcome: Outcome) -> Iterator[str]:
    """For a candidate that is wrong only at another size than it was given."""
    if (failure := outcome.failure) is None:
        return
    if failure.trial.probe in SHAPE_PROBES and not failure.candidate.runner.contract.shapes:
        yield f"It is wrong only at another size; {line_to_add('shapes', 'fixed')}."


def quantisation_advice(pair: Pair, outcome: Outcome) -> Iterator[str]:
    """For a failing candidate that holds or computes in 8 bits, unlike the reference."""

    def is_quantised(runs: Runs) -> bool:
        modules = runs.runner.abilities.modules
        state = runs.runner.instance().module.state_dict() if modules else {}
        narrow = (
            t.element_size() == 1 and t.dtype != torch.bool and t.numel() > 1
            for name, t in tree.tensors(state).items()
            if "mask" not in name
        )
        return any(narrow) or any(_QUANTISING.search(event) for event in set(runs.events))

    if (
        outcome.failure
        and pair.rule.is_automatic
        and not pair.original.evidence.quantised
        and is_quantised(pair.original.candidate)
        and not is_quantised(pair.original.reference)
    ):
        yield (
            "The candidate looks quantised, and so inexact on purpose. Say what it quantises, as "
            "in `contract: {quantizes: {weight: {format: int8}}}`, and it is judged against a "
            "textbook quantiser."
        )


def _check_names(
    pair: Pair, key: str, kind: str, names: Collection[str], known: Collection[str]
) -> None:
    for name in names:
        if not any(is_under(each, [name]) for each in known):
            raise SpecError.at(_field(pair, key), unknown_name(kind, name, known))


def _field(pair: Pair, key: str) -> str:
    return f"candidate.contract.{key}" if pair.model else f"contract.{key}"
