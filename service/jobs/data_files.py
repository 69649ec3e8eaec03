"""Attached files that a spec names as data, such as known.json. They need no sandbox."""

import posixpath
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from os import devnull
from pathlib import Path
from typing import Any

import sqlalchemy as sa

from parity.spec.cases import Case
from parity.spec.loading import checked_specs
from parity.spec.paths import LocalPath, paths_of, with_paths

from ..store.tables import uploads
from ..store.uploads import PREFIX, Upload
from .attachments import Files
from .submission import Submission


def named_files(cases: Sequence[Case]) -> dict[LocalPath, str]:
    """The relative paths in the cases, each with the name that its attached file would have."""
    return {
        local: posixpath.normpath(local.written_path)
        for local in paths_of(cases, Path(devnull))
        if not local.text.startswith((PREFIX, "/", "~"))
    }


def code_among(names: Collection[str], cases: Sequence[Case]) -> list[str]:
    """Code may import or open any file beside it, so only those named as data are not code."""
    named = named_files(cases) if names else {}
    data = {name for local, name in named.items() if not local.is_code}
    data -= {name for local, name in named.items() if local.is_code}
    return [name for name in names if name not in data]


def data_as_uploads(submission: Submission) -> Submission:
    """If none of its files is code, it becomes a plain job whose specs name them as uploads."""
    cases, files = submission.cases or (), submission.files
    if not files or code_among(files, cases):
        return submission
    paths = {
        (local.field.rpartition(".")[2], local.text): PREFIX + files[name]
        for local, name in named_files(cases).items()
        if name in files
    }
    specs, cases = checked_specs([with_paths(spec, paths).to_data() for spec in submission.specs])
    return replace(submission, specs=specs, cases=cases, files={})


def describe_files(connection: sa.Connection, files: Files) -> dict[str, Upload | None]:
    """None for a file that has expired."""
    found = _uploads(connection, files.values())
    return {name: found.get(upload_id) for name, upload_id in files.items()}


def uploads_in(connection: sa.Connection, specs: Any) -> Files:
    """The uploads that stored `specs` name: by file name or, where two share one, as written."""
    ids = {text.removeprefix(PREFIX) for text in _texts(specs) if text.startswith(PREFIX)}
    found = _uploads(connection, ids).values()
    counts = Counter(upload.name for upload in found)
    return {(each.name if counts[each.name] == 1 else each.path): each.id for each in found}


def uploads_as_files(connection: sa.Connection, specs: Any, attached: Files) -> tuple[Any, Files]:
    """Undoes `data_as_uploads`, so that a file in a job that is edited can be chosen anew."""
    files = {
        name: upload_id
        for name, upload_id in uploads_in(connection, specs).items()
        if not name.startswith(PREFIX) and name not in attached
    }
    # With ./ in front, since `pretrained` takes a bare name for one on the hub.
    names = {PREFIX + upload_id: f"./{name}" for name, upload_id in files.items()}

    def renamed(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: renamed(item) for key, item in value.items()}
        if isinstance(value, list):
            return [renamed(item) for item in value]
        return names.get(value, value) if isinstance(value, str) else value

    return renamed(specs), {**attached, **files}


def _uploads(connection: sa.Connection, ids: Collection[str]) -> dict[str, Upload]:
    query = uploads.select().where(uploads.c.id.in_(list(ids)), uploads.c.sha256.is_not(None))
    rows = connection.execute(query.order_by(uploads.c.name)).mappings() if ids else ()
    return {row["id"]: Upload(**row, path=PREFIX + row["id"]) for row in rows}


def _texts(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _texts(item)
