"""Users' files, kept in the database in chunks, so that hosts need no shared disk."""

import hashlib
import itertools
import math
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import IO

import sqlalchemy as sa
from pydantic import BaseModel, Field
from sqlalchemy.dialects import postgresql, sqlite
from sqlalchemy.exc import SQLAlchemyError

from parity.core.errors import Refusal

from ..errors import ApiError
from .columns import now
from .database import Database
from .space import check_room
from .tables import upload_chunks, uploads

PREFIX = "upload:"
# Small, so that storing a chunk never holds SQLite's single write lock for long.
CHUNK_BYTES = 2**20


class Upload(BaseModel):
    id: str
    name: str
    size: int
    sha256: str
    path: str = Field(description="What to write in a spec in place of the file's path.")


def store_upload(database: Database, file: IO[bytes], name: str | None) -> Upload:
    """The same bytes get the same id, and are stored once. Loaders go by the name's suffix, so
    that is part of the id."""
    name = _file_name(name, file.read(9))
    file.seek(0)
    sha256 = hashlib.file_digest(file, "sha256").hexdigest()  # type: ignore[call-overload]
    size = file.seek(0, os.SEEK_END)
    upload_id = hashlib.sha256(f"{sha256}{Path(name).suffix.lower()}".encode()).hexdigest()[:32]
    upload = Upload(id=upload_id, name=name, size=size, sha256=sha256, path=PREFIX + upload_id)
    with database.write() as connection:
        if mark_used(connection, upload_id):
            return upload
    check_room(database, size)
    try:
        _store_chunks(database, upload, file)
    except BaseException:
        with suppress(SQLAlchemyError):  # They then go once the database is back.
            delete_unfinished(database, uploads.c.id == upload_id)
        raise
    return upload


def _store_chunks(database: Database, upload: Upload, file: IO[bytes]) -> None:
    # Two requests may be storing it at once, and the other may fail and delete what is there.
    insert = sqlite.insert if database.is_sqlite else postgresql.insert
    row = insert(uploads).values(id=upload.id, name=upload.name, size=upload.size, used_at=now())

    def touch(connection: sa.Connection) -> None:
        connection.execute(
            row.on_conflict_do_update(index_elements=["id"], set_={"used_at": now()})
        )

    file.seek(0)
    for number, content in enumerate(iter(lambda: file.read(CHUNK_BYTES), b"")):
        with database.write() as connection:
            touch(connection)
            chunk = {"upload_id": upload.id, "number": number, "content": content}
            connection.execute(insert(upload_chunks).on_conflict_do_nothing(), chunk)
    with database.write() as connection:
        touch(connection)
        chunks = sa.select(sa.func.count()).where(upload_chunks.c.upload_id == upload.id)
        if connection.scalar(chunks) != math.ceil(upload.size / CHUNK_BYTES):
            detail = "The database lost a part of the upload while it was stored. Send it again."
            raise ApiError(503, "database-unavailable", detail, {"Retry-After": "2"})
        finished = uploads.update().where(uploads.c.id == upload.id)
        connection.execute(finished.values(sha256=upload.sha256))


def delete_unfinished(database: Database, which: sa.ColumnElement[bool]) -> None:
    with database.write() as connection:
        connection.execute(uploads.delete().where(which, uploads.c.sha256.is_(None)))


def _file_name(requested: str | None, start: bytes) -> str:
    """A name that is safe on any disk. Loaders go by the suffix, so guess one if unnamed."""
    if requested and (name := re.sub(r"[^A-Za-z0-9._-]", "_", requested)[-100:].lstrip(".")):
        return name
    if start.startswith(b"PK"):
        return "upload.npz"
    return "upload.safetensors" if start[8:] == b"{" else "upload"


def mark_used(connection: sa.Connection, upload_id: str) -> bool:
    """Postpone the upload's expiry. Returns False if there is no such upload."""
    known = (uploads.c.id == upload_id) & uploads.c.sha256.is_not(None)
    return connection.execute(uploads.update().where(known).values(used_at=now())).rowcount == 1


def read_upload(database: Database, upload_id: str) -> Iterator[bytes]:
    """Yield the upload's bytes, without holding a connection between chunks."""
    chunk = sa.select(upload_chunks.c.content).where(upload_chunks.c.upload_id == upload_id)
    for number in itertools.count():
        with database.read() as connection:
            content = connection.scalar(chunk.where(upload_chunks.c.number == number))
        if content is None:
            return
        yield content


def fetch_upload(
    database: Database, upload_id: str, folder: Path, path: Path | None = None
) -> Path:
    """Write the upload to `path`, or else to a file of its own name below `folder`."""
    with database.read() as connection:
        upload = connection.execute(uploads.select().where(uploads.c.id == upload_id)).first()
    if upload is None:
        raise Refusal(f"The upload {upload_id} has expired. Upload the file again.")
    path = path or folder / upload.id / upload.name
    path.parent.mkdir(parents=True, exist_ok=True)
    digest = hashlib.sha256()
    with path.open("wb") as file:
        for content in read_upload(database, upload_id):
            digest.update(content)
            file.write(content)
    if digest.hexdigest() != upload.sha256:
        raise Refusal(f"The upload {upload_id} is damaged in the database. Upload the file again.")
    return path
