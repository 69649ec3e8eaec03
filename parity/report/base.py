"""What every part of a report is made of."""

import math
from collections.abc import Iterable
from enum import StrEnum
from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, PlainSerializer, WithJsonSchema

from parity.core.settings import plain

_NUMBER = [{"type": "number"}, {"enum": ["NaN", "Infinity", "-Infinity"]}]


def _plain_numbers(values: list[float | None]) -> Any:
    return values if math.isfinite(sum(filter(None, values))) else plain(values)


#: A float whose NaN and infinities are the JSON strings "NaN", "Infinity" and "-Infinity".
Number = Annotated[
    float, PlainSerializer(plain, when_used="json"), WithJsonSchema({"anyOf": _NUMBER})
]
#: A list of those and of nulls, written with one call: a heat map has thousands.
Numbers = Annotated[
    list[float | None],
    PlainSerializer(_plain_numbers, when_used="json"),
    WithJsonSchema({"type": "array", "items": {"anyOf": [*_NUMBER, {"type": "null"}]}}),
]


class Part(BaseModel):
    # Unknown keys are kept, so that a report from a later release passes through whole.
    model_config = ConfigDict(extra="allow", frozen=True, protected_namespaces=())


class Verdict(StrEnum):
    PASS = "pass"
    FAIL = "fail"
    #: It ran, but proves nothing.
    INCONCLUSIVE = "inconclusive"
    #: It could not run.
    ERROR = "error"


def worst(verdicts: Iterable[Verdict]) -> Verdict:
    """A proven fault outranks everything, and nothing at all is never a pass."""
    present = set(verdicts)
    order = (Verdict.FAIL, Verdict.ERROR, Verdict.INCONCLUSIVE, Verdict.PASS)
    return next((verdict for verdict in order if verdict in present), Verdict.INCONCLUSIVE)
