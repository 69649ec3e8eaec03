"""The shape of a spec. What its names and settings mean is checked in `resolve`."""

from collections.abc import Iterable, Iterator, Mapping, Sized
from pathlib import PurePath
from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from parity.core.errors import SpecError, shown
from parity.core.settings import (
    CODE,
    FILE,
    AnyCase,
    Device,
    Dtype,
    NotAFlag,
    PythonTarget,
    Settings,
    canonical,
    plain,
    validate,
)
from parity.spec.contract import Contract
from parity.spec.tolerance import Budget, Tolerance, read_tolerance

# The GPUs of the largest single machines.
MOST_RANKS = 16
# The largest sweep that we know of in use has 144 cases; a report of this many is about 100 MB.
MAX_CASES = 5000
# The most checks, probes or matrix keys in a spec: about ten times the number that exist.
_MOST_NAMES = 300
# A model of 80 layers has about a thousand weights.
_MOST_WEIGHTS = 20_000


def _check_length(items: Sized, most: int) -> None:
    if len(items) > most:
        raise ValueError(f"It has {len(items):,} entries; the limit is {most:,}. Shorten it.")


def _free_form(value: object) -> object:
    return {} if value is None else plain(value)


def _optimizer(value: object) -> object:
    return (
        {"python" if ".py:" in value else "optimizer": value} if isinstance(value, str) else value
    )


def _text(value: object) -> object:
    return str(value) if isinstance(value, int | float | PurePath) else value


FreeForm = Annotated[dict[str, Any], BeforeValidator(_free_form)]
Text = Annotated[
    str, Field(min_length=1, max_length=1000, pattern=r"^[^\x00]*$"), BeforeValidator(_text)
]


def _python_file(text: str) -> str:
    if not text.strip().endswith(".py"):
        raise ValueError(f"Got {shown(text)}. Name a Python file, such as task.py.")
    return text.strip()


PythonFile = Annotated[Text, AfterValidator(_python_file)]


class PythonModel(Settings):
    python: PythonTarget = Field(
        description="`file.py:function`; it takes (config, inputs) and returns (module, args)."
    )


class KernelBenchModel(Settings):
    kernelbench: PythonFile = Field(
        description="A task's file, with `Model`, `get_inputs` and `get_init_inputs`.",
        json_schema_extra=CODE,
    )


class Data(Settings):
    inputs: Text | None = Field(
        default=None,
        description="A safetensors or npz file of inputs, by argument name.",
        json_schema_extra=FILE,
    )
    upstream: Text | None = Field(
        default=None,
        description="A safetensors or npz file of upstream gradients, by output name.",
        json_schema_extra=FILE,
    )


class WeightSource(Settings):
    """Which of the reference's parameters make up one of the candidate's."""

    concat: list[str] = Field(min_length=1, description="The reference's names, in order.")
    transpose: bool = Field(default=False, description="Transpose each before joining them.")
    dim: int = Field(default=0, description="The axis of the candidate's tensor to join along.")

    @classmethod
    def prepare(cls, value: Any) -> Any:
        if isinstance(value, str | list):
            value = {"concat": value}
        if isinstance(value, Mapping):
            value = {("concat" if key == "from" else key): item for key, item in value.items()}
            if isinstance(value.get("concat"), str):
                value["concat"] = [value["concat"]]
        return value


class Side(Settings):
    """One implementation of the model. A bare name is short for `{name: ...}`."""

    name: Text | None = Field(default=None, description="A built-in or plug-in implementation.")
    python: PythonTarget | None = Field(
        default=None,
        description="`file.py:function`; it takes a copy of the reference module and returns a "
        "module or callable with the same signature. `name` is then only a label.",
    )
    kernelbench: PythonFile | None = Field(
        default=None,
        description="For a KernelBench task: the file that has `ModelNew`.",
        json_schema_extra=CODE,
    )
    config: FreeForm = Field(default={}, description="Overrides of the config for this side.")
    options: FreeForm = Field(
        default={}, description="The implementation's options. They may also go next to `name`."
    )
    device: Device | None = None
    environment: Text | None = Field(
        default=None,
        description="Another Python environment to run this side in: its folder or its python.",
        json_schema_extra=CODE,
    )
    bundle: Text | None = Field(
        default=None,
        description="For the reference: a file from `parity record`, to use in its place.",
        json_schema_extra=FILE,
    )
    dump: Text | None = Field(
        default=None,
        description="For the candidate: a file or a folder of the tensors that it wrote out.",
        json_schema_extra=FILE,
    )
    weights: dict[str, WeightSource] = Field(
        default={}, description="For each renamed, transposed or fused parameter, its source."
    )
    contract: Contract = Field(
        default_factory=lambda: _NO_CONTRACT, description="What the candidate promises."
    )
    optimizer: Annotated[FreeForm, BeforeValidator(_optimizer)] = Field(
        default={}, description="Overrides of the training check's optimiser for this side."
    )
    ranks: Annotated[int, Field(ge=1, le=MOST_RANKS), NotAFlag] | None = Field(
        default=None, description="Run it as this many processes of torch.distributed."
    )

    @classmethod
    def prepare(cls, value: Any) -> Any:
        if isinstance(value, str):
            return {"python": value} if ".py:" in value else {"name": value}
        if not isinstance(value, Mapping):
            return value
        fields = {k: v for k, v in value.items() if canonical(str(k)) in cls.model_fields}
        if isinstance(weights := fields.get("weights"), Mapping):
            _check_length(weights, _MOST_WEIGHTS)
        inline = {k: v for k, v in value.items() if k not in fields}
        if inline and isinstance(options := fields.get("options") or {}, Mapping):
            fields["options"] = {**inline, **options}
        return fields

    @property
    def label(self) -> str:
        return self.name or PurePath(self.python or self.kernelbench or self.dump or "default").name


# Shared. Pydantic would copy a plain default for each spec, which is most of reading a small one.
_NO_CONTRACT: Contract = Contract()
_NO_DATA = Data()
_DEFAULT_SIDE = Side()


def _names(value: object) -> object:
    """A list, from a list, one item, or names with commas between them."""
    if isinstance(value, str):
        return [name.strip() for name in value.split(",") if name.strip()]
    if isinstance(value, Mapping):
        return [{name: settings} for name, settings in value.items()]
    return value


def _values(value: object) -> object:
    return list(value) if isinstance(value, list | tuple | range) else [value]


def check_entries(checks: Iterable[str | dict[str, Any]]) -> Iterator[tuple[str, Any]]:
    """The name and settings of each entry of `checks`."""
    for entry in checks:
        yield from ({entry: {}} if isinstance(entry, str) else entry).items()


def _is_kernelbench(model: object) -> bool:
    keys = model if isinstance(model, Mapping) else ()
    return isinstance(model, KernelBenchModel) or "kernelbench" in map(canonical, map(str, keys))


class Spec(Settings):
    """What to compare, on what, and how strictly. Only `model` is required."""

    schema_version: Literal[1] = 1
    name: Text | None = Field(default=None, description="A label; history is kept under it.")
    model: str | PythonModel | KernelBenchModel
    config: FreeForm = Field(default={}, description="The model's config, under its usual keys.")
    pretrained: Text | None = Field(
        default=None, description="A hub name or a folder. Default: random weights from `seed`."
    )
    revision: Text | None = Field(
        default=None, description="The branch, tag or commit of `pretrained` on the hub."
    )
    size: Annotated[Literal["full", "tiny"], AnyCase] = Field(
        default="full",
        description="`tiny` shrinks an architecture but still uses all its features.",
    )
    inputs: FreeForm = {}
    data: Data = Field(
        default_factory=lambda: _NO_DATA, description="Your own tensors, instead of random ones."
    )
    reference: Side = Field(
        default_factory=lambda: _DEFAULT_SIDE, description="Default: the plain implementation."
    )
    candidate: Side | list[Side] = Field(default_factory=lambda: _DEFAULT_SIDE)
    dtype: Dtype = "float32"
    device: Device = "auto"
    mode: Annotated[Literal["eval", "train"], AnyCase] = "eval"
    checks: list[str | dict[str, FreeForm]] | None = Field(
        default=None,
        description="Names, or `{name: settings}`. Default: forward, and backward where the "
        "candidate has one.",
    )
    tolerance: Annotated[Literal["auto"] | Tolerance | Budget, BeforeValidator(read_tolerance)] = (
        "auto"
    )
    probes: Literal["auto", "none"] | list[str] = "auto"
    vary: dict[
        str,
        Annotated[list[Any], BeforeValidator(_values), Field(min_length=1, max_length=_MOST_NAMES)],
    ] = Field(
        default={},
        max_length=_MOST_NAMES,
        description="Values to try as well: for a keyword that both sides take, or for a parameter "
        "of the function that makes the arguments.",
    )
    effort: Annotated[Literal["quick", "normal", "thorough"], AnyCase] = Field(
        default="normal", description="How far the probes search for an input that breaks it."
    )
    scope: Annotated[Literal["auto", "model", "modules"], AnyCase] = Field(
        default="auto", description="`auto` judges the whole model, and each module of both sides."
    )
    accepted: Text | None = Field(
        default=None,
        description="A file from `parity accept`. Its differences pass, until they grow.",
        json_schema_extra=FILE,
    )
    diagnose: bool = Field(default=True, description="After a failure, look for where and why.")
    seed: Annotated[int, Field(ge=0, lt=2**62), NotAFlag] = 0
    matrix: dict[str, list[Any]] = Field(
        default={}, description="Dotted keys with their values: one case per combination."
    )

    @classmethod
    def prepare(cls, value: Any) -> Any:
        """KernelBench times the forward pass of a module as it was made, which is in train mode."""
        given = (
            {canonical(str(k)): v for k, v in value.items()} if isinstance(value, Mapping) else {}
        )
        if not _is_kernelbench(given.get("model")):
            return value
        defaults = {"mode": "train", "checks": ["forward", "speed"]}
        return {**value, **{key: each for key, each in defaults.items() if key not in given}}

    @field_validator("model", mode="before")
    @classmethod
    def _model(cls, value: object) -> object:
        if isinstance(value, str):
            return validate(PythonModel, {"python": value}) if ".py:" in value else value
        if _is_kernelbench(value):
            return validate(KernelBenchModel, value)
        if isinstance(value, Mapping | PythonModel):
            return validate(PythonModel, value)
        raise ValueError(f"Got {shown(value)}. Name a model, or write {{python: file.py:fn}}.")

    @field_validator("candidate", mode="before")
    @classmethod
    def _candidates(cls, value: object) -> object:
        if not isinstance(value, list | tuple):
            return validate(Side, value)
        if not value:
            raise ValueError("The list is empty. Name a candidate, or leave the key out.")
        _check_length(value, MAX_CASES)
        return [validate(Side, item, str(index)) for index, item in enumerate(value)]

    @field_validator("checks", mode="before")
    @classmethod
    def _checks(cls, value: object) -> object:
        value = _names(value)
        if isinstance(value, list | tuple):
            if not value:
                raise ValueError("The list is empty. Name a check, or leave the key out.")
            _check_length(value, _MOST_NAMES)
            if odd := [item for item in value if not isinstance(item, str | Mapping)]:
                raise ValueError(f"Got {shown(odd[0])}, but a check's name is needed.")
        return value

    @field_validator("probes", mode="before")
    @classmethod
    def _probes(cls, value: object) -> object:
        if value is None or isinstance(value, bool):
            return "none" if value is False else "auto"
        names = _names(value)
        if not isinstance(names, list | tuple) or not all(isinstance(n, str) for n in names):
            raise ValueError(f"Got {shown(value)}. Write auto, none or a list of names.")
        _check_length(names, _MOST_NAMES)
        names = [canonical(name) for name in names]
        # `[auto]` is not `auto`: as a list it also runs under a stated tolerance.
        if names == ["none"] or (names == ["auto"] and isinstance(value, str)):
            return names[0]
        return names or "none"

    @field_validator("matrix", mode="before")
    @classmethod
    def _matrix(cls, value: object) -> object:
        if not isinstance(value, Mapping):
            return {} if value is None else value
        _check_length(value, _MOST_NAMES)
        return {str(k): plain(v if isinstance(v, list | tuple) else [v]) for k, v in value.items()}

    @model_validator(mode="after")
    def _no_empty_axis(self) -> Self:
        for key, values in self.matrix.items():
            if not values:
                raise SpecError.at(f"matrix.{key}", "The list is empty. Give it a value.")
        return self

    @property
    def model_name(self) -> str:
        if isinstance(self.model, str):
            return canonical(self.model)
        is_task = isinstance(self.model, KernelBenchModel)
        return PurePath(getattr(self.model, "kernelbench" if is_task else "python")).name

    @property
    def candidates(self) -> list[Side]:
        return self.candidate if isinstance(self.candidate, list) else [self.candidate]

    def to_data(self) -> dict[str, Any]:
        """What was set, as JSON data that reads back as the same spec."""
        return self.model_dump(mode="json", exclude_unset=True)
