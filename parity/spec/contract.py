"""What a candidate promises, and so what it is not blamed for."""

from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from parity.core.errors import shown
from parity.core.settings import Dtype, NotAFlag, Settings

#: In `overwrites`, the gradient that the backward pass is given.
UPSTREAM = "upstream"


def _listed(value: object) -> object:
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    return [] if value is None else list(value) if isinstance(value, Collection) else [value]


def _shapes(value: object) -> object:
    if isinstance(value, str) and value.strip().lower() == "fixed":
        return "fixed"
    if value is None or isinstance(value, Mapping):
        return value or None
    raise ValueError(
        f"Got {shown(value)}. Write fixed, or divisors by axis, as in {{x: {{1: 16}}}}."
    )


Divisors = dict[str, dict[int, Annotated[int, Field(ge=1), NotAFlag]]]


class Contract(Settings):
    dtypes: Annotated[list[Dtype], BeforeValidator(_listed)] = Field(
        default=[], description="It is never called in another."
    )
    shapes: Annotated[Literal["fixed"] | Divisors | None, BeforeValidator(_shapes)] = Field(
        default=None,
        description="`fixed`: it is never called with other sizes. Or, by input and axis, what the "
        "size must be a multiple of.",
    )
    overwrites: Annotated[list[str], BeforeValidator(_listed)] = Field(
        default=[], description="Arguments that it may write to; `upstream` for that gradient."
    )
    omits: Annotated[list[str], BeforeValidator(_listed)] = Field(
        default=[], description="Outputs of the reference that it need not give."
    )

    def objection(
        self, shapes: Mapping[str, Sequence[int]], original: Mapping[str, Sequence[int]]
    ) -> str | None:
        """Why the candidate may not be called on inputs of these shapes; None if it may."""
        if self.shapes == "fixed":
            same = all(tuple(original.get(name, s)) == tuple(s) for name, s in shapes.items())
            return None if same else "its contract fixes the shapes"
        for name, divisors in (self.shapes or {}).items():
            for axis, divisor in divisors.items() if name in shapes else ():
                if not -len(shapes[name]) <= axis < len(shapes[name]):
                    return f"{name} has no axis {axis}"
                if shapes[name][axis] % divisor:
                    return f"its contract wants axis {axis} of {name} to be a multiple of {divisor}"
        return None


def is_under(name: str, parents: Collection[str]) -> bool:
    """Whether a tensor is one of `parents`, or inside one of them."""
    return any(name == parent or name.startswith(f"{parent}.") for parent in parents)


def line_to_add(key: str, value: Any) -> str:
    """For a failure that a contract would explain."""
    text = f"[{', '.join(value)}]" if isinstance(value, list) else value
    return f"if that is by design, add `contract: {{{key}: {text}}}` to the candidate"
