"""Everything in a spec that names code, a file on the local disk, or another host.

We search the expanded cases, not the spec's text, so that a caller that restricts paths also sees
those that a matrix sets.
"""

import os
import re
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from parity.core.errors import SpecError
from parity.core.settings import URL, validate
from parity.spec.cases import Case, expand
from parity.spec.optimizer import OptimizerSettings
from parity.spec.schema import PythonModel, Spec

_PLAIN = {type(None), str, int, bool, float, dict, list}
_HUB_NAME = re.compile(r"[A-Za-z0-9][\w.-]*(/[A-Za-z0-9][\w.-]*)?")


@dataclass(frozen=True)
class LocalPath:
    field: str
    #: As written; for code it may end in `:function`.
    text: str
    is_code: bool

    @property
    def written_path(self) -> str:
        head, _, function = self.text.rpartition(":")
        return head if self.is_code and head.endswith(".py") and function else self.text

    def under(self, folder: Path) -> Path:
        """The absolute path. Links are not followed: a virtual environment's Python is one."""
        return Path(os.path.abspath(folder / os.path.expanduser(self.written_path)))  # noqa: PTH100, PTH111


def local_paths(
    specs: Sequence[Spec], folder: Path, only: Collection[int] | None = None
) -> list[LocalPath]:
    """The paths that the specs would read or run. `pretrained` counts as a path, unless it looks
    like a hub name and nothing in `folder` has that name."""
    return paths_of(expand(specs, only), folder)


def paths_of(cases: Sequence[Case], folder: Path) -> list[LocalPath]:
    seen: set[object] = set()
    return list(dict.fromkeys(path for case in cases for path in _paths(case, folder, seen)))


def candidate_code(case: Case) -> tuple[str, ...]:
    """The user's code that only the candidate runs."""
    paths = _paths(case, Path(os.devnull), set())
    return tuple(p.text for p in paths if p.is_code and p.field.startswith("candidate."))


def addresses(cases: Sequence[Case]) -> dict[str, str]:
    """The URLs that the cases would call, each with its field."""
    return {
        str(getattr(side.options, name)): f"{role}.{name}"
        for case in cases
        for role, side in (("reference", case.reference), ("candidate", case.candidate))
        for name in _urls(side.implementation.options)
    }


def anchored(spec: Spec, folder: Path) -> Spec:
    """`spec` with its local paths absolute. Raises `SpecError` for one that does not exist."""
    absolute = {}
    for local in local_paths([spec], folder):
        path = local.under(folder)
        if not os.path.exists(path):  # noqa: PTH110 (Path.exists raises on a name too long)
            raise SpecError.at(
                local.field, f"There is nothing at {path}. A relative path starts from {folder}."
            )
        key = local.field.rpartition(".")[2]
        absolute[key, local.text] = str(path) + local.text.removeprefix(local.written_path)
    return with_paths(spec, absolute) if absolute else spec


def with_paths(spec: Spec, paths: dict[tuple[str, str], str]) -> Spec:
    """`spec` with paths replaced. A key is (last part of the field's name, path as written)."""

    def rewrite(value: Any, key: str) -> Any:
        if isinstance(value, dict):
            return {k: rewrite(v, k.rpartition(".")[2].strip().lower()) for k, v in value.items()}
        if isinstance(value, list):
            return [rewrite(item, key) for item in value]
        if not isinstance(value, str):
            return value
        # In a matrix, a bare `file.py:function` may stand for a side, a model or an optimiser.
        key = "python" if key in ("model", "reference", "candidate", "optimizer") else key
        return paths.get((key, value), paths.get((key, value.strip()), value))

    return validate(Spec, rewrite(spec.to_data(), ""))


def _paths(case: Case, folder: Path, seen: set[object]) -> Iterator[LocalPath]:
    """`seen` has the blocks of earlier cases, which are not searched again."""
    spec = case.spec
    if isinstance(spec.model, PythonModel):
        yield LocalPath("model.python", spec.model.python, True)
    if spec.pretrained and (
        not _HUB_NAME.fullmatch(spec.pretrained) or os.path.lexists(folder / spec.pretrained)
    ):
        yield LocalPath("pretrained", spec.pretrained, False)
    yield from _marked_paths(case.inputs, "inputs", seen)
    for role, side in (("reference", case.reference), ("candidate", case.candidate)):
        if side.spec.python:
            yield LocalPath(f"{role}.python", side.spec.python, True)
        yield from _marked_paths(side.options, role, seen)
        if side.spec.optimizer:
            optimizer = validate(OptimizerSettings, side.spec.optimizer)
            yield from _marked_paths(optimizer, f"{role}.optimizer", set())
    for name, settings in case.checks.items():
        yield from _marked_paths(settings, f"checks.{name}", seen)
    yield from _marked_paths(spec, "", seen)


def _marked_paths(block: BaseModel, prefix: str, seen: set[object]) -> Iterator[LocalPath]:
    """The paths in the fields marked `FILE` or `CODE`, at any depth."""
    if (key := (prefix, id(block))) in seen:
        return
    seen.add(key)
    marks = _marks(type(block))
    for name, value in vars(block).items():
        if type(value) in _PLAIN and (value is None or name not in marks):
            continue
        field = f"{prefix}.{name}" if prefix else name
        if isinstance(value, BaseModel):
            yield from _marked_paths(value, field, seen)
        elif name in marks:
            yield LocalPath(field, str(value), marks[name] == "code")


@cache
def _urls(block: type[BaseModel]) -> list[str]:
    return [name for name, info in block.model_fields.items() if info.json_schema_extra == URL]


@cache
def _marks(block: type[BaseModel]) -> dict[str, object]:
    extras = ((name, info.json_schema_extra) for name, info in block.model_fields.items())
    return {name: e["local"] for name, e in extras if isinstance(e, dict) and "local" in e}
