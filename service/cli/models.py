"""`parity models`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

import typer

from .options import AsJson

if TYPE_CHECKING:
    from ..catalog import ModelEntry


def models(
    name: Annotated[str | None, typer.Argument(help="A model to show in full.")] = None,
    as_json: AsJson = False,
) -> None:
    """List the models and their implementations."""
    from parity.core.registry import MODELS

    from ..catalog import describe_model, describe_models

    entries = [describe_model(MODELS.find(name, ""))] if name else describe_models()
    if as_json:
        data = [entry.model_dump(mode="json") for entry in entries]
        print(json.dumps(data[0] if name else data, indent=2))
    elif name:
        print("\n".join(_in_full(entries[0])))
    else:
        for entry in entries:
            print(f"{entry.name}\n  {entry.summary}")
            print(f"  {', '.join(_role(entry, each.name) for each in entry.implementations)}")
        print("\n`parity models NAME` shows one model's checks, config and inputs.")


def _role(entry: "ModelEntry", name: str) -> str:
    roles = {entry.candidate: " (default candidate)", entry.reference: " (reference)"}
    return name + roles.get(name, "")


def _in_full(entry: "ModelEntry") -> list[str]:
    lines = [f"{entry.name}: {entry.summary}", "", "implementations"]
    for each in entry.implementations:
        lines += [f"  {_role(entry, each.name)}: {each.summary}", *_keys(each.options, "    ")]
    lines += ["", "checks", f"  {', '.join(entry.checks)}"]
    for title, schema in (("config", entry.config), ("inputs", entry.inputs)):
        if keys := _keys(schema, "  "):
            lines += ["", title, *keys]
    return lines


def _keys(schema: dict[str, Any], indent: str) -> list[str]:
    lines = []
    for key, field in schema.get("properties", {}).items():
        default = f": {json.dumps(field['default'])}" if "default" in field else ""
        choices = " | ".join(map(str, field.get("enum", ())))
        note = "; ".join(filter(None, (choices, field.get("description"))))
        lines.append(f"{indent}{key}{default}" + (f"  # {note}" if note else ""))
    return lines
