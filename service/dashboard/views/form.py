"""A model's schema as form fields, and a filled form as a spec."""

import json
import shlex
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from parity.core.errors import Problem, SpecError, shown
from parity.core.settings import DTYPES, plain
from parity.spec.reader import read_documents

from ...catalog import ModelEntry
from ..wording import setting

Schema = Mapping[str, Any]


@dataclass(frozen=True)
class Field:
    #: Its dotted key in the spec.
    name: str
    label: str
    #: How to read it: `text` as typed, `value` and `mapping` as YAML, `texts` as one or a list.
    kind: Literal["text", "texts", "value", "mapping", "choices"] = "text"
    #: What an empty field stands for.
    default: str = ""
    choices: Sequence[str] = ()
    hint: str = ""


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    fields: list[Field] = field(default_factory=list)


def sections(model: ModelEntry, reference: str | None, candidate: str | None) -> list[Section]:
    """`reference` and `candidate` are the chosen implementations, whose options get fields."""
    names = [each.name for each in model.implementations]
    schemas = {each.name: each.options for each in model.implementations}
    sides = [
        Field("name", "name", hint="A label. History is kept under it."),
        Field("reference.name", "reference", default=model.reference, choices=names),
        Field("candidate.name", "candidate", default=model.candidate or "", choices=names),
    ]
    for role, name in (
        ("reference", reference or model.reference),
        ("candidate", candidate or model.candidate),
    ):
        sides += _schema_fields(schemas.get(name or "", {}), f"{role}.options", f"{role}'s ")
    overrides = "Settings for the candidate alone, as `key: value` lines."
    sides.append(Field("candidate.config", "candidate's config", "mapping", hint=overrides))
    config = _schema_fields(model.config, "config")
    if model.pretrained:
        hint = "A hub name or a folder. Without it, weights are seeded."
        config.insert(0, Field("pretrained", "pretrained", hint=hint))
    return [
        Section("sides", "What to compare", sides),
        Section("config", "Model", config),
        Section("inputs", "Inputs", _schema_fields(model.inputs, "inputs")),
        Section("judging", "How to run and judge", _judging(model)),
    ]


def _judging(model: ModelEntry) -> list[Field]:
    checks = "With none ticked: forward, and backward where the candidate has one."
    matrix = "One case for each combination, such as `dtype: [float32, bfloat16]`."
    return [
        Field("dtype", "dtype", default="float32", choices=list(DTYPES)),
        Field(
            "device", "device", default="auto", hint="cpu, or an accelerator: cuda, cuda:1, xpu."
        ),
        Field("mode", "mode", default="eval", choices=["eval", "train"]),
        Field("tolerance", "tolerance", "value", "auto", hint="Or {rtol: 1e-5, atol: 1e-5}."),
        Field("probes", "probes", "value", "auto", hint="Or none, or names with commas."),
        Field("effort", "effort", default="normal", choices=["quick", "normal", "thorough"]),
        Field("seed", "seed", "value", "0"),
        Field("checks", "checks", "choices", choices=model.checks, hint=checks),
        Field("matrix", "matrix", "mapping", hint=matrix),
    ]


def _schema_fields(schema: Schema, prefix: str, owner: str = "") -> list[Field]:
    properties = schema.get("properties", {})
    fields = [_field(f"{prefix}.{key}", owner + key, each) for key, each in properties.items()]
    if schema and schema.get("additionalProperties") is not False:
        hint = "Any of the model's own keys, as `key: value` lines."
        fields.append(Field(prefix, f"{owner}other keys", "mapping", hint=hint))
    return fields


def _field(name: str, label: str, schema: Schema) -> Field:
    forms = [form for form in schema.get("anyOf", [schema]) if form.get("type") != "null"]
    types = {form.get("type") for form in forms}
    choices: list[str] = []
    if all("enum" in form for form in forms):
        choices = [setting(choice) for form in forms for choice in form["enum"]]
    elif types == {"boolean"}:
        choices = ["true", "false"]
    kind: Literal["text", "texts", "value"] = "text" if types == {"string"} else "value"
    if types == {"array"} and forms[0].get("items", {}).get("type") == "string":
        kind = "texts"
    default = "" if schema.get("default") is None else setting(schema["default"])
    return Field(name, label, kind, default, choices, schema.get("description", ""))


def read_spec(
    model: ModelEntry, fields: Iterable[Field], posted: Mapping[str, Sequence[str]]
) -> tuple[dict[str, Any], list[Problem]]:
    """The spec from the fields that could be read, and what is wrong with the others."""
    spec: dict[str, Any] = {"model": model.name}
    problems = []
    for each in fields:
        if not (texts := [text for text in posted.get(each.name, ()) if text.strip()]):
            continue
        try:
            value = plain(_read(each, texts))
        except SpecError as error:
            problems += [Problem(each.name, problem.message) for problem in error.problems]
            continue
        *path, key = each.name.split(".")
        holder = spec
        for part in path:
            holder = holder.setdefault(part, {})
        holder[key] = holder.get(key, {}) | value if each.kind == "mapping" else value
    return spec, problems


def _read(each: Field, texts: Sequence[str]) -> Any:
    text = texts[0].strip()
    match each.kind:
        case "choices":
            return list(texts)
        case "text":
            return text
        case "texts" if not text.startswith("["):
            return [text]
        case "mapping":
            documents = read_documents(texts[0])
            if len(documents) != 1 or not isinstance(documents[0], dict):
                raise SpecError.at("", f"Got {shown(text)}. Write `key: value` lines.")
            return documents[0]
    return read_documents(f"value: {' '.join(text.splitlines())}")[0]["value"]


def place_problems(problems: Iterable[Problem], names: Sequence[str]) -> dict[str, list[str]]:
    """Group messages by form field. Those about no field go under the empty name."""
    placed: dict[str, list[str]] = {}
    for problem in problems:
        role, _, rest = problem.field.partition(".")
        # `candidate` may mean the field `candidate.name`, and `candidate.x` the option `x`.
        spellings = (problem.field, f"{problem.field}.name", f"{role}.options.{rest}")
        if exact := next((name for name in spellings if name in names), None):
            placed.setdefault(exact, []).append(problem.message)
        else:
            within = (name for name in names if problem.field.startswith((f"{name}.", f"{name}[")))
            placed.setdefault(max(within, key=len, default=""), []).append(str(problem))
    return placed


def curl(
    address: str, body: str | Mapping[str, Any], files: Iterable[str] = (), *, token: bool
) -> str:
    """The command that submits the same job."""
    text = body if isinstance(body, str) else json.dumps(body, indent=2, ensure_ascii=False)
    lines = [f"curl {shlex.quote(f'{address}/v1/jobs?wait=60')}"]
    if token:
        lines.append('-H "Authorization: Bearer $PARITY_TOKEN"')
    text = f"\n{text.rstrip()}\n" if "\n" in text else text
    names = [json.dumps(name, ensure_ascii=False) for name in files]
    lines += [f"-F {shlex.quote(f'file=@{name};filename={name}')}" for name in names]
    # Unlike their other options, these never take a leading @ for a file's name.
    lines.append(
        f"--form-string {shlex.quote(f'spec={text}')}"
        if names
        else f"--data-raw {shlex.quote(text)}"
    )
    return " \\\n  ".join(lines)
