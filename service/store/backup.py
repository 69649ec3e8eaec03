"""Backups. A backup is always a SQLite file, so it can also move a service to Postgres."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import sqlalchemy as sa

from ..errors import SetupError
from ..settings import Settings
from .database import Database, reason
from .deadline import without_deadline
from .tables import jobs, metadata, shards, workers
from .vault import Vault

# An upload's rows are a megabyte each.
_ROWS_AT_ONCE = 64


@without_deadline()
def back_up(database: Database, path: Path) -> int:
    """Write a snapshot while the service keeps running. Returns the number of jobs in it."""
    if path.exists():
        raise SetupError(f"{path} exists, and a backup overwrites nothing. Name a new file.")
    if not path.parent.is_dir():
        raise SetupError(f"There is no folder {path.parent}. Make it, or name another.")
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        partial = Path(folder) / "parity.db"
        with (
            _file(partial, database.vault) as copy,
            _snapshot(database) as source,
            copy.write() as target,
        ):
            count = _copy(source, target)
        partial.chmod(0o600)  # It has every job's code, data and log.
        partial.rename(path)
    return count


@without_deadline()
def restore(database: Database, path: Path) -> int:
    """Fill an empty database, wholly or not at all. Unfinished jobs are queued again."""
    if not os.path.isfile(path):  # noqa: PTH113 (never raises)
        raise SetupError(f"There is no file {path}. Name one that `parity backup` wrote.")
    with tempfile.TemporaryDirectory() as folder:
        # Work on a copy, because a backup from an earlier release is first migrated and encrypted.
        working = Path(shutil.copyfile(path, Path(folder) / "parity.db"))
        _verify(working, path)
        with database.write() as target:
            if not database.is_sqlite:  # It waits while the copy is migrated.
                target.exec_driver_sql("SET LOCAL idle_in_transaction_session_timeout = 0")
            for table in _tables():
                if target.execute(table.select().limit(1)).first():
                    raise SetupError(
                        f"{database.name} is not empty (it has {table.name}). Restore into a new "
                        "data folder or database."
                    )
            with _file(working, database.vault) as copy, copy.read() as source:
                count = _copy(source, target)
            if not database.is_sqlite:
                _advance_sequences(target)
    return count


def _tables() -> list[sa.Table]:
    return [table for table in metadata.sorted_tables if table is not workers]


def _copy(source: sa.Connection, target: sa.Connection) -> int:
    for table in _tables():
        # A reproduction refers to its job, so it comes after that.
        order = [jobs.c.parent_id.is_not(None)] if table is jobs else []
        query = table.select().order_by(*order, *table.primary_key)
        query = query.execution_options(yield_per=_ROWS_AT_ONCE)
        for rows in source.execute(query).mappings().partitions():
            target.execute(table.insert(), [dict(row) for row in rows])
    target.execute(shards.update().values(workflow_id=None))
    return target.execute(sa.select(sa.func.count()).select_from(jobs)).scalar_one()


@contextmanager
def _snapshot(database: Database) -> Iterator[sa.Connection]:
    with database.read() as connection:
        if database.is_sqlite:
            connection.exec_driver_sql("BEGIN")
        else:
            connection.execution_options(isolation_level="REPEATABLE READ")
        yield connection


@contextmanager
def _file(path: Path, vault: Vault) -> Iterator[Database]:
    database = Database(Settings(data_dir=path.parent, database_url=None), vault)
    try:
        database.migrate()
        yield database
    finally:
        database.engine.dispose()  # Closing merges the write-ahead log into the file.


def _verify(file: Path, name: Path) -> None:
    engine = sa.create_engine(sa.URL.create("sqlite", database=str(file)), poolclass=sa.NullPool)
    try:
        with engine.connect() as connection:
            connection.exec_driver_sql("SELECT version_num FROM alembic_version").all()
            finding = connection.exec_driver_sql("PRAGMA quick_check(1)").scalar()
    except sa.exc.DBAPIError as error:
        finding = reason(error)
    if finding != "ok":
        raise SetupError(f"{name} is damaged, or is not from `parity backup`: {finding}.")


def _advance_sequences(connection: sa.Connection) -> None:
    for table in _tables():
        if (column := table.autoincrement_column) is not None:
            sequence = sa.func.pg_get_serial_sequence(table.name, column.name)
            connection.execute(sa.select(sa.func.setval(sequence, sa.func.max(column))))
