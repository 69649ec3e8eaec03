"""Loads validated specs from a file, a text or Python data."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from parity.core.errors import SpecError, shown
from parity.core.registry import MODELS
from parity.core.settings import validate
from parity.spec.cases import Case, check_count, count_cases, expand
from parity.spec.paths import anchored
from parity.spec.reader import MAX_BYTES, check_size, read_documents
from parity.spec.schema import Spec

Source = Spec | Mapping[str, Any] | Sequence[Spec | Mapping[str, Any]] | str | os.PathLike[str]


class Checked(NamedTuple):
    specs: list[Spec]
    cases: list[Case]


def parse_specs(content: bytes | str) -> list[Spec]:
    """The specs in a JSON or YAML text, with every case checked. Touches no file."""
    return specs_from_data(read_documents(content))


def specs_from_data(documents: Sequence[object]) -> list[Spec]:
    """Specs from data that is already parsed, with every case checked. Touches no file."""
    return checked_specs(documents).specs


def checked_specs(documents: Sequence[object]) -> Checked:
    if not documents:
        raise SpecError.at("", "The list of specs is empty.")
    check_size(documents)
    check_count(count := len(documents))
    specs = []
    for number, document in enumerate(documents):
        specs.append(_spec(document, f"[{number}]" if len(documents) > 1 else ""))
        check_count(count := count - 1 + count_cases(specs[-1]))
    return Checked(specs, expand(specs))


def load_specs(source: Source) -> list[Spec]:
    """Specs from a path or from data, with their local paths made absolute and checked.

    Paths in a file are relative to that file, and otherwise to the working directory.
    """
    folder = Path.cwd()
    if isinstance(source, str | os.PathLike):
        specs = parse_specs(read_file(Path(source)))
        folder = Path(source).absolute().parent
    else:
        specs = specs_from_data(source if isinstance(source, list | tuple) else [source])
    return [anchored(spec, folder) for spec in specs]


def read_file(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            content = file.read(MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise SpecError.at(
            "", f"Cannot read {str(path)!r}: {reason}. Give the path of a JSON or YAML spec."
        ) from None
    if len(content) > MAX_BYTES:
        raise SpecError.at("", f"{path} is over the limit of {MAX_BYTES:,} bytes. Split it.")
    return content


def _spec(document: object, field: str) -> Spec:
    if not isinstance(document, Mapping | Spec):
        raise SpecError.at(
            field, f"Got {shown(document)}, but a spec is a mapping such as `model: gpt2-lm`."
        )
    if isinstance(document, Mapping) and "model" not in document:
        if "model_type" in document:  # A config.json, pasted as it is.
            wanted = document["model_type"], "*"
            names = (name for each in wanted for name, f in MODELS.items() if f.model_type == each)
            document = {"model": next(names), "config": document}
        elif isinstance(matrix := document.get("matrix"), Mapping) and (
            isinstance(models := matrix.get("model"), list) and models
        ):
            document = {**document, "model": models[0]}
    return validate(Spec, document, field)
