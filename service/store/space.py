"""Whether there is room to store anything."""

import os
import secrets
import shutil
import tempfile
from pathlib import Path

from parity.report.figures import size

from ..errors import ApiError
from .columns import now
from .database import Database
from .tables import upload_chunks, uploads

# Kept free, so that running jobs can end and rows can be deleted: SQLite's log grows to 4 MiB, and
# a large case's result is a few MB.
_RESERVE = 16 * 2**20
# Past 2 KiB Postgres stores a value apart, so the gaps between other rows do not hold it.
_PROBE_BYTES = 4096


def check_room(database: Database, needed: int = 0) -> None:
    """Raises `ApiError` (507) unless `needed` bytes fit. Postgres does not tell its free space."""
    if database.file is not None:
        with database.read() as connection:
            unused = (
                "SELECT freelist_count * page_size FROM pragma_freelist_count, pragma_page_size"
            )
            reusable = connection.exec_driver_sql(unused).scalar_one()
        _check_disk(database.file.parent, "database's", needed - reusable)


def check_can_store(database: Database) -> None:
    """Raises `ApiError` (507) if a disk is full, or the database's own error if a write fails."""
    check_room(database)
    _check_disk(Path(tempfile.gettempdir()), "temporary folder's", 0)
    name = f"probe-{secrets.token_hex(8)}"
    with database.write() as connection:
        connection.execute(uploads.insert().values(id=name, name=name, size=0, used_at=now()))
        chunk = {"upload_id": name, "number": 0, "content": os.urandom(_PROBE_BYTES)}
        connection.execute(upload_chunks.insert(), chunk)
        connection.execute(uploads.delete().where(uploads.c.id == name))


def _check_disk(folder: Path, whose: str, needed: int) -> None:
    if (missing := needed + _RESERVE - shutil.disk_usage(folder).free) > 0:
        raise ApiError(
            507,
            "disk-full",
            f"The {whose} disk is full: it lacks {size(missing)}. Make room on it, or delete old "
            "jobs and uploads with `parity prune`.",
        )
