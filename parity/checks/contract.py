"""Checks that a contract speaks of this case: a misspelt name would promise nothing."""

from collections.abc import Collection

from parity.comparison.pair import Pair, shapes_of
from parity.core.errors import SpecError, unknown_name
from parity.spec.contract import UPSTREAM, is_under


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
    if contract.omits:
        given = pair.original.reference.result(False)
        names = [*given.outputs, *given.others, *given.objects]
        _check_names(pair, "omits", "output", contract.omits, names)


def _check_names(
    pair: Pair, key: str, kind: str, names: Collection[str], known: Collection[str]
) -> None:
    for name in names:
        if not any(is_under(each, [name]) for each in known):
            raise SpecError.at(_field(pair, key), unknown_name(kind, name, known))


def _field(pair: Pair, key: str) -> str:
    return f"candidate.contract.{key}" if pair.model else f"contract.{key}"
