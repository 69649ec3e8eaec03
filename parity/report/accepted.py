"""Accepted differences: their part of a report, and the file that `parity accept` writes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field, PositiveInt

from parity.core.errors import SpecError
from parity.core.settings import validate
from parity.report.base import Part

#: In the place of a module's name.
WHOLE_MODEL = "(whole model)"
_FORMAT = 2
# An entry for each of 80 layers takes about 60 kB.
_MAX_BYTES = 2**22
_Share = Annotated[float, Field(ge=0, allow_inf_nan=False)]


class Size(Part):
    """An error against the reference in float64, as a share of the tensor's own RMS or maximum."""

    rms: _Share = 0.0
    max: _Share = 0.0
    systematic: _Share | None = Field(default=None, description="`rms` without the rounding.")


#: By kind of tensor: output, input_grad, param_grad or buffer.
Sizes = dict[str, Size]


#: 36 float32 numbers, in base64.
_Fingerprint = Annotated[str, Field(pattern=r"^[A-Za-z0-9+/]{192}$")]


class ConfirmedCause(Part):
    """What is needed, beside the cause's text, to apply it to the reference."""

    kind: str
    value: float | None = Field(default=None, description="Its fitted number, such as an epsilon.")
    backward: bool = Field(default=False, description="It shows only in gradients.")
    in_steps: bool = Field(default=False, description="It lies inside a norm or an activation.")


class Difference(Part):
    """Where two sides differ, by how much, and why."""

    reason: str = Field(default="", description="Why it was accepted.")
    cause: str | None = Field(default=None, description="The diagnosis's.")
    confirmed: ConfirmedCause | None = Field(
        default=None, description="With it, only this cause is accepted, and sizes are not used."
    )
    model: str
    dtype: str
    modules: dict[str, Sizes] = Field(min_length=1, description="On the case's own inputs.")
    probes: dict[str, Sizes] = Field(default={}, description="The trials on which it is larger.")
    only_under: list[str] = Field(
        default=[], description="The trials on which it failed, if it passes as given."
    )
    fingerprints: dict[str, list[_Fingerprint]] = Field(
        default={}, description="Of the error, by module and trial, where no cause is confirmed."
    )
    shapes: dict[str, dict[str, list[PositiveInt]]] = Field(
        default={}, description="Of each module's inputs, when its fingerprints were taken."
    )

    @property
    def place(self) -> str:
        """Its modules in a few words, with `*` for the numbers in which they differ."""
        names = [name for name in self.modules if name != WHOLE_MODEL]
        patterns = list(dict.fromkeys(re.sub(r"(?<![^.])\d+(?![^.])", "*", n) for n in names))
        shown = names if len(names) == len(patterns) else patterns
        return ", ".join(shown[:2]) + " and others" * bool(shown[2:]) or "the whole model"


class Accepted(Part):
    difference: Difference
    status: Literal["accepted", "grown", "not_needed", "not_run"] = Field(
        description="not_needed: the sides agree there. not_run: the case had already failed, or "
        "the cause does not fit this reference."
    )


class _File(Part):
    format: int = _FORMAT
    differences: list[Difference]


def read_accepted(path: str | Path, field: str) -> list[Difference]:
    name, advice = Path(path).name, "Name a file that `parity accept` wrote."
    try:
        with Path(path).open("rb") as opened:
            content = opened.read(_MAX_BYTES + 1)
        if len(content) > _MAX_BYTES:
            raise ValueError(f"it is over {_MAX_BYTES:,} bytes")
        data = json.loads(content)
    except (OSError, ValueError, RecursionError) as error:
        cause = getattr(error, "strerror", None) or error
        raise SpecError.at(field, f"Cannot read {name}: {cause}. {advice}") from None
    if isinstance(data, dict) and data.get("format", _FORMAT) not in (1, _FORMAT):
        raise SpecError.at(field, f"{name} is in a later format than {_FORMAT}. Upgrade parity.")
    try:
        return validate(_File, data).differences
    except SpecError as error:
        raise SpecError.at(field, f"In {name}, {error.problems[0]} {advice}") from None


def largest_rms(sizes: Iterable[Sizes]) -> float:
    return max((size.rms for each in sizes for size in each.values()), default=0.0)


def larger(first: Sizes, second: Sizes) -> Sizes:
    def of(one: Size, other: Size) -> Size:
        known = [size.systematic for size in (one, other) if size.systematic is not None]
        rms, most = max(one.rms, other.rms), max(one.max, other.max)
        return Size(rms=rms, max=most, systematic=max(known, default=None))

    return {kind: of(first.get(kind, Size()), second.get(kind, Size())) for kind in first | second}


def _joined(first: Mapping[str, Sizes], second: Mapping[str, Sizes]) -> dict[str, Sizes]:
    return {key: larger(first.get(key, {}), second.get(key, {})) for key in {**first, **second}}


def _kind(each: Difference) -> object:
    return each.model, each.dtype, each.confirmed, each.confirmed and each.cause


def merged(differences: Iterable[Difference]) -> list[Difference]:
    """Those of one kind that share a module become one, with the later reason."""
    found: list[Difference] = []
    for new in differences:
        for at, old in enumerate(found):
            if _kind(old) == _kind(new) and old.modules.keys() & new.modules:
                both = old.fingerprints, new.fingerprints
                update = {
                    "reason": new.reason,
                    "cause": new.cause or old.cause,
                    "modules": _joined(old.modules, new.modules),
                    "probes": _joined(old.probes, new.probes),
                    "only_under": list(dict.fromkeys([*old.only_under, *new.only_under])),
                    "fingerprints": {
                        key: list(dict.fromkeys(text for of in both for text in of.get(key, ())))
                        for key in both[0] | both[1]
                    },
                    "shapes": new.shapes | old.shapes,
                }
                found[at] = old.model_copy(update=update)
                break
        else:
            found.append(new)
    return found


def file_text(differences: Sequence[Difference]) -> str:
    """JSON with a line for each module and each trial, so that a review shows what has changed."""

    def written(value: object, depth: int) -> str:
        if isinstance(value, dict) and value and depth < 4:
            lines = [f"{written(k, depth)}: {written(v, depth + 1)}" for k, v in value.items()]
        elif isinstance(value, list) and value and depth < 2:
            lines = [written(item, depth + 1) for item in value]
        else:
            return json.dumps(value, ensure_ascii=False)
        start, end = "{}" if isinstance(value, dict) else "[]"
        inner = ",\n".join("  " * (depth + 1) + line for line in lines)
        return f"{start}\n{inner}\n{'  ' * depth}{end}"

    entries = [each.model_dump(mode="json", exclude_defaults=True) for each in differences]
    return written({"format": _FORMAT, "differences": entries}, 0) + "\n"
