"""A failing tensor in plain words: what differs, by how much, and what would have been allowed."""

import math
from collections import Counter
from collections.abc import Sequence

from parity.report import wording
from parity.report.figures import digits_to_tell_apart, listed, number, percent, plural, ranks_named
from parity.report.tensors import TensorRow, is_gradient

_TITLES = {
    "output": "the output {}",
    "input_grad": "the gradient of {}",
    "param_grad": "the gradient of {}",
    "input": "what it writes to {}",
    "update": "the update of {}",
    "state": "the optimiser's {}",
    "weight": "the final value of {}",
    "decode_output": "{} from cached decoding",
}
# An error is described as a wrong factor if that explains this share of it. For the `repeatable`
# question the error is only an estimate, so there the share need only lie in this range.
_MOSTLY_A_FACTOR, _LIKE_A_FACTOR = 0.9, (0.7, 1.5)
# If the error is this many times the reference, show both values: a percentage would say little.
_DWARFED = 100


def tensor_title(row: TensorRow) -> str:
    if row.kind == "output" and row.name.startswith("output"):
        return f"the {row.place}"
    return _TITLES.get(row.kind, "{}").format(row.place)


def mismatch(row: TensorRow, *, in_module: str | None = None) -> str:
    """One or two sentences, without the first capital and the last full stop. `in_module` has just
    been named, and is not named again."""
    title = tensor_title(row)
    if row.module and row.module == in_module:
        title = tensor_title(row.model_copy(update={"module": None})).replace("the out", "its out")
    when = " under no_grad" * row.no_grad
    when += f" on {ranks_named(row.ranks)}" if row.ranks else ""
    when += f" at step {row.step}" if row.step else ""
    when = when and f"{when.strip()}, "
    if row.message == wording.NOT_WRITTEN:
        return f"{when}it never updates {row.place}, but the reference does"
    if row.message:
        return f"{when}{title} {row.message}"
    if not math.isfinite(row.error):
        return f"{when}{title} differs by NaN or infinity"
    found, allowed = _amounts(row)
    return f"{when}{title} {found}. {_source_of_limit(row)} {allowed}"


def counted(rows: Sequence[TensorRow]) -> str:
    """Such as `2 outputs and 16 gradients`."""

    def noun(row: TensorRow) -> str:
        if is_gradient(row.kind):
            return "gradient"
        return "output" if row.kind.endswith("output") else "other tensor"

    return listed([plural(count, each) for each, count in Counter(map(noun, rows)).items()])


def _source_of_limit(row: TensorRow) -> str:
    stated = {
        "tolerance": "Your tolerance allows a difference of",
        "budget": "Your budget allows",
        "accepted": "The accepted difference allows",
    }
    if row.question == "logic":
        # Otherwise the figure seems far too small for the job's dtype.
        return "Both sides were rerun in higher precision, where rounding explains only"
    if row.limit_origin in (wording.QUANTISED_RMS, wording.QUANTISED_LARGEST):
        return "A sound quantiser of this format explains at most"
    rounding = f"Rounding in {row.dtype}" if row.dtype else "Rounding"
    return stated.get(row.question, f"{rounding} explains at most")


def _amounts(row: TensorRow) -> tuple[str, str]:
    """What was found and what is allowed, in the same unit."""
    digits = digits_to_tell_apart(row.error, row.limit)
    if row.question in ("budget", "accepted"):
        return _stated_amounts(row, digits)
    if (element := _one_element(row)) is not None:
        return element, number(row.limit * (row.size or 1 if row.question == "slope" else 1))
    if (slope := _explaining_slope(row)) is not None:
        allowed = percent(abs(slope) / row.ratio, digits)
        if abs(slope) >= 0.5:
            factor = round(1 + slope, 6)
            found = f"is {number(factor, 3)} times what it should be" if factor else "is all zeros"
            return found, allowed
        way = "large" if slope > 0 else "small"
        return f"is {percent(abs(slope), digits)} too {way} on average", allowed
    if row.question == "slope":
        return f"is scaled wrongly by {percent(row.error, digits)}", percent(row.limit, digits)
    error = number(row.error, digits)
    amount = f"{error} on average"
    if row.limit_origin.startswith(wording.LARGEST):
        amount = f"as much as {error}"
    elif row.question == "repeatable":
        amount += " in the same way on every input"
    scale = f", on values of about {number(row.size)}" if row.size else ""
    return f"differs by {amount}{scale}", number(row.limit, digits)


def _stated_amounts(row: TensorRow, digits: int) -> tuple[str, str]:
    error, limit = percent(row.error, digits), percent(row.limit, digits)
    if row.limit_origin == wording.MEAN_KL:
        found = f"moves the predictions by a KL divergence of {number(row.error, digits)} per token"
        return found, number(row.limit, digits)
    if row.limit_origin == wording.TOP_TOKEN:
        return f"gives another top token at {error} of the positions", limit
    return f"differs by {error} of its size", limit


def _one_element(row: TensorRow) -> str | None:
    """Both sides' values, where one element says it all."""
    worst, is_alone = row.worst, math.prod(row.shape) == 1
    if worst is None or not (is_alone or row.question == "tolerance" or row.relative > _DWARFED):
        return None
    digits = digits_to_tell_apart(worst.reference, worst.candidate, 2) + 1
    at = "" if is_alone else f" at {worst.index},"
    values = number(worst.candidate, digits), number(worst.reference, digits)
    return f"is {values[0]}{at} where it should be {values[1]}"


def _explaining_slope(row: TensorRow) -> float | None:
    if not row.slope or not math.isfinite(row.ratio):
        return None
    if row.question == "slope":
        return math.copysign(row.error, row.slope)
    if row.question == "repeatable":
        share = abs(row.slope) * (row.size or 0) / row.error
        return row.slope if _LIKE_A_FACTOR[0] < share < _LIKE_A_FACTOR[1] else None
    return row.slope if abs(row.slope) >= _MOSTLY_A_FACTOR * row.relative else None
