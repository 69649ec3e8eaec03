"""The files that are sent along with a spec: its own Python code, and what that reads."""

import io
import posixpath
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

import sqlalchemy as sa

from parity.core.errors import SpecError, shown

from ..context import Service
from ..store.tables import documents
from ..store.uploads import store_upload

# Kernels' sources are small. Tensors and models go to POST /v1/uploads.
MAX_BYTES, MAX_FILES = 16 * 2**20, 500
#: By each file's path from the spec's folder, the id of its upload.
Files = Mapping[str, str]


def checked_names(written: Iterable[str]) -> list[str]:
    """Each as a plain relative path. Raises `SpecError`."""
    names = [posixpath.normpath(name.replace("\\", "/")) for name in written]
    if len(names) > MAX_FILES:
        raise SpecError.at("files", f"There are {len(names)}; the limit is {MAX_FILES}.")
    folders = {str(folder) for name in names for folder in PurePosixPath(name[:256]).parents}
    for name in names:
        outside = name.startswith(("/", "~")) or name.split("/")[0] == ".."
        if outside or name == "." or not name.isprintable() or len(name.encode()) > 255:
            raise SpecError.at("files", f"{shown(name)} is not a path inside the spec's folder.")
        if name in folders or names.count(name) > 1:
            raise SpecError.at("files", f"{shown(name)} is given twice. Attach it once.")
    return names


def store_files(service: Service, files: Iterable[tuple[str, bytes]]) -> Files:
    given = list(files)
    names = checked_names(name for name, _ in given)
    return {
        name: store_upload(service.database, io.BytesIO(content), posixpath.basename(name)).id
        for name, (_, content) in zip(names, given, strict=True)
    }


def get_files(connection: sa.Connection, job_id: str) -> Files:
    return connection.scalar(sa.select(documents.c.files).where(documents.c.job_id == job_id)) or {}
