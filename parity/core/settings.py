"""The base class of all settings in a spec, and field types that accept common spellings."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, model_validator
from pydantic_core import ErrorDetails

from parity.core.errors import Problem, SpecError, shown, unknown_name

_MOST_PROBLEMS = 20
_DEVICES = ("auto", "cpu", "cuda", "hpu", "mps", "mtia", "npu", "xpu")
DTYPES = {
    "float32": ("fp32", "f32", "float", "single"),
    "float16": ("fp16", "f16", "half"),
    "bfloat16": ("bf16",),
    "float64": ("fp64", "f64", "double"),
}


def canonical(name: str) -> str:
    """A name as it is registered: letter case, spaces and `_` for `-` make no difference."""
    return name.strip().lower().replace("_", "-").replace(" ", "-")


def _dtype(value: object) -> str:
    text = str(value).strip().lower().removeprefix("torch.")
    for name, aliases in DTYPES.items():
        if text == name or text in aliases:
            return name
    raise ValueError(unknown_name("dtype", value, DTYPES))


def _device(value: object) -> str:
    text = re.sub(r"^gpu", "cuda", str(value).strip().lower())
    text = {"cpu:0": "cpu", "mps:0": "mps"}.get(text, text)
    kind = text.partition(":")[0]
    # A plug-in may give its device any name, so only the machine that runs the job can tell most
    # wrong names. Swapped letters in a usual one are refused here.
    swapped = kind not in _DEVICES and sorted(kind) in map(sorted, _DEVICES)
    indexed = "" if kind in ("auto", "cpu") else "(:(0|[1-9][0-9]?))?"
    if swapped or not re.fullmatch(f"[a-z][a-z_]{{1,30}}{indexed}", text):
        raise ValueError(
            f"{unknown_name('device', value, _DEVICES)} Any other accelerator of torch's will do "
            "too. To choose one of several, write cuda:N."
        )
    return text


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"Got {str(value).lower()}, but a number is needed.")
    return value


def _python_target(value: object) -> object:
    if isinstance(value, str):
        path, _, function = value.strip().rpartition(":")
        if not path.endswith(".py") or not function.isidentifier():
            raise ValueError(f"Got {shown(value)}. Write it as path/to/file.py:function.")
        return value.strip()
    return value


def _word(value: object) -> object:
    if value is None:
        return "none"
    return value.strip().lower() if isinstance(value, str) else value


Dtype = Annotated[Literal["float32", "float16", "bfloat16", "float64"], BeforeValidator(_dtype)]
Device = Annotated[str, BeforeValidator(_device)]
#: Annotates a `Literal` of lower-case words, to accept any letter case, and null for "none".
AnyCase = BeforeValidator(_word)
NotAFlag = BeforeValidator(_not_a_flag)
# No axis of a real model is longer; the bound keeps size arithmetic within 64 bits.
Count = Annotated[int, Field(ge=1, le=2**24), NotAFlag]
Index = Annotated[int, Field(ge=0, le=2**24), NotAFlag]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), NotAFlag]
Probability = Annotated[float, Field(ge=0, le=1), NotAFlag]
PythonTarget = Annotated[str, BeforeValidator(_python_target)]
Padding = Annotated[Literal["none", "right", "left", "holes"], AnyCase]

#: Marks a field as a path to local data or code: `Field(json_schema_extra=FILE)`.
FILE: dict[str, Any] = {"local": "file"}
CODE: dict[str, Any] = {"local": "code"}
#: Marks a field as an address that the job will call.
URL: dict[str, Any] = {"calls": "url"}


class Settings(BaseModel):
    """A frozen block of settings that refuses unknown keys and reads known ones in any case."""

    model_config = ConfigDict(extra="forbid", frozen=True, protected_namespaces=())

    @classmethod
    def prepare(cls, value: Any) -> Any:
        """Turn a shorthand into the full mapping, before keys are checked."""
        return value

    @model_validator(mode="before")
    @classmethod
    def _match_keys(cls, value: Any) -> Any:
        value = cls.prepare({} if value is None else value)
        if not isinstance(value, Mapping):
            return value
        known = _spellings(cls)
        matched: dict[str, Any] = {}
        problems = []
        for key, item in value.items():
            name = known.get(canonical(str(key)))
            if name is None and cls.model_config.get("extra") == "allow":
                name = str(key)
            if name is None:
                problems.append(Problem(str(key), unknown_name("key", key, cls.model_fields)))
            elif name in matched:
                problems.append(Problem(name, f"Given twice, once as {shown(key)}. Keep one."))
            else:
                matched[name] = item
            if len(problems) == _MOST_PROBLEMS:
                break
        if problems:
            raise SpecError(*problems)
        return matched


@cache
def _spellings(block: type[BaseModel]) -> dict[str, str]:
    return {canonical(name): name for name in block.model_fields}


class NoSettings(Settings):
    """For a model, implementation or check that has no settings."""


Block = TypeVar("Block", bound=BaseModel)


def validate(block: type[Block], value: object, field: str = "") -> Block:
    """`value` as a `block`, or a `SpecError` whose paths start at `field`."""
    try:
        return block.model_validate(value)
    except ValidationError as error:
        details = error.errors(include_url=False)[:_MOST_PROBLEMS]
        problems = [problem for detail in details for problem in _problems(detail)]
        raise SpecError(*problems[:_MOST_PROBLEMS]).within(field) from None


def _problems(detail: ErrorDetails) -> tuple[Problem, ...]:
    # Pydantic puts the union member that it tried into the path, as `list[Side]` or `Side`.
    steps = [str(step) for step in detail["loc"]]
    field = ".".join(step for step in steps if not re.search(r"\[|^[A-Z][a-z]+[A-Z]?\w*$", step))
    cause = detail.get("ctx", {}).get("error")
    if isinstance(cause, SpecError):
        return cause.within(field).problems
    if cause is not None:
        message = str(cause)
    elif detail["type"] == "missing":
        message = "This key is required: add it."
    elif detail["type"] == "literal_error" and isinstance(detail["input"], str):
        choices = re.findall(r"'([^']*)'", detail["ctx"]["expected"])
        message = unknown_name("value", detail["input"], choices)
    elif detail["type"] in ("model_type", "dict_type"):
        message = f"Got {shown(detail['input'])}, but a mapping of keys to values is needed."
    else:
        message = f"Got {shown(detail['input'])}. {detail['msg'].replace('Input', 'It', 1)}."
    return (Problem(field, message),)


def require_divisible(width_key: str, width: int, count_key: str, count: int) -> None:
    """Refuse a width that cannot be cut into `count` equal parts, and offer values that can."""
    if width % count == 0:
        return
    small = [n for n in range(1, math.isqrt(width) + 1) if width % n == 0]
    divisors = {*small, *(width // n for n in small)}
    nearest = min(divisors, key=lambda n: (abs(n - count), n))
    raise SpecError.at(
        count_key,
        f"{count} does not divide {width_key} {width}. Set {count_key} to {nearest}, "
        f"or {width_key} to {math.ceil(width / count) * count}.",
    )


def plain(value: Any) -> Any:
    """`value` as strict JSON data, with NaN and the infinities spelt as words."""
    if value is None or isinstance(value, str | int):
        return value
    if isinstance(value, Mapping):
        return {str(key): plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return "NaN" if math.isnan(value) else "Infinity" if value > 0 else "-Infinity"
    return value if isinstance(value, float) else str(value)
