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


Size = Annotated[int, Field(ge=1), NotAFlag]
Names = Annotated[list[str], BeforeValidator(_listed)]
Divisors = dict[str, dict[int, Size]]


class Quantisation(Settings):
    format: Literal["int8", "int4", "float8_e4m3fn", "float8_e5m2", "mxfp4", "nvfp4"]
    group: Size | tuple[Size, Size] | Literal["tensor"] | None = Field(
        default=None,
        description="What shares a scale: so many values of a row, a block of rows and columns, or "
        "the whole `tensor`. Default: a row; 32 values in mxfp4, and 16 in nvfp4.",
    )
    zero_point: bool = Field(default=False, description="For integers: each group has an offset.")

    @classmethod
    def prepare(cls, value: Any) -> Any:
        value = {"format": value} if not isinstance(value, Mapping | Quantisation) else value
        if isinstance(value, Mapping) and "format" in value:
            return {**value, "format": str(value["format"]).removeprefix("torch.")}
        return value


class Contract(Settings):
    dtypes: Annotated[list[Dtype], BeforeValidator(_listed)] = Field(
        default=[], description="It is never called in another."
    )
    shapes: Annotated[Literal["fixed"] | Divisors | None, BeforeValidator(_shapes)] = Field(
        default=None,
        description="`fixed`: it is never called with other sizes. Or, by input and axis, what the "
        "size must be a multiple of.",
    )
    overwrites: Names = Field(
        default=[], description="Arguments that it may write to; `upstream` for that gradient."
    )
    omits: Names = Field(default=[], description="Outputs of the reference that it need not give.")
    detaches: Names = Field(
        default=[], description="Outputs that need no gradient, such as a logged metric."
    )
    outputs: Names = Field(
        default=[],
        description="Its arguments that receive the reference's results, in order. One that the "
        "reference lacks is allocated, and filled with NaN.",
    )
    tf32: bool = Field(
        default=False, description="Its float32 products are in TF32, as `tl.dot`'s are."
    )
    quantizes: dict[str, Quantisation] = Field(
        default={},
        max_length=1000,
        description="By argument, weight or `layer.input`, with `*` as a wildcard: its format.",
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
