"""The files that are sent along with a spec: its own Python code, and what that reads."""

import io
import posixpath
from collections.abc import Iterable, Mapping
from pathlib import PurePosixPath

import sqlalchemy as sa

from parity.core.errors import SpecError, shown

from ..context import Service
from ..errors import ApiError
from ..store.tables import documents, uploads
from ..store.uploads import mark_used, store_upload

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
    _check_size(sum(len(content) for _, content in given))
    return {
        name: store_upload(service.database, io.BytesIO(content), posixpath.basename(name)).id
        for name, (_, content) in zip(names, given, strict=True)
    }


def claim_files(connection: sa.Connection, files: Files) -> None:
    """Keep them for a new job. A form names files that were stored earlier, so add them up here."""
    total = 0
    for name, upload_id in files.items():
        if not mark_used(connection, upload_id):
            raise SpecError.at("files", f"{shown(name)} has expired. Attach it again.")
        stored = sa.select(uploads.c.size).where(uploads.c.id == upload_id)
        total += connection.execute(stored).scalar_one()
    _check_size(total)


def _check_size(total: int) -> None:
    if total > MAX_BYTES:
        raise ApiError(
            413,
            "too-large",
            f"The attached files have {total:,} bytes; the limit is {MAX_BYTES:,}. Send tensors "
            "and models to POST /v1/uploads.",
        )


def get_files(connection: sa.Connection, job_id: str) -> Files:
    return connection.scalar(sa.select(documents.c.files).where(documents.c.job_id == job_id)) or {}
