"""One way to read and write, on SQLite and on Postgres."""

import os
import socket
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import psutil
import sqlalchemy as sa
import tenacity
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from ..errors import SetupError
from ..logs import log
from ..settings import Settings
from .deadline import without_deadline
from .tables import workers
from .vault import KEY_FILE, Vault, encrypt_stored

if TYPE_CHECKING:
    from dbos import DBOSClient

#: Keys of Postgres's advisory locks; "pa" in ASCII keeps them apart from other programs'.
MIGRATION_LOCK, DISPATCH_LOCK = 0x7061_0001, 0x7061_0002


class Database:
    def __init__(self, settings: Settings, vault: Vault | None = None) -> None:
        self.url = _url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        #: None for Postgres.
        self.file = Path(str(self.url.database)) if self.is_sqlite else None
        self._settings = settings
        self.engine = _sqlite(self.url) if self.is_sqlite else self.postgres_engine()
        # Postgres may serve several machines, and a key that one of them made would stay there.
        self.vault = vault or Vault(settings.secret_key, self.file and self.file.parent / KEY_FILE)
        self.engine.update_execution_options(vault=self.vault)

    def postgres_engine(self) -> sa.Engine:
        try:
            from .postgres import postgres_engine
        except ImportError:
            raise SetupError('Postgres needs its driver: pip install ".[postgres]".') from None
        return postgres_engine(self.url, self._settings, _client_name(os.getpid()))

    @property
    def name(self) -> str:
        """The URL without its password or options."""
        return self.url.set(query={}).render_as_string(hide_password=True)

    @property
    def secret_url(self) -> str:
        return self.url.render_as_string(hide_password=False)

    def is_open_in(self, process: psutil.Process) -> bool:
        """Whether a process on this machine is connected to it."""
        if self.file is not None:
            return str(self.file.resolve()) in (each.path for each in process.open_files())
        query = sa.text(
            "SELECT application_name FROM pg_stat_activity WHERE datname = current_database()"
        )
        with self._explaining_failure(), self.read() as connection:
            return _client_name(process.pid) in connection.scalars(query).all()

    def read(self) -> sa.Connection:
        return self.engine.connect()

    @contextmanager
    def write(self, lock: int | None = None) -> Iterator[sa.Connection]:
        """A transaction. SQLite runs one at a time; Postgres, one at a time per `lock`."""
        with self.engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE")
            elif lock is not None:
                connection.execute(sa.select(sa.func.pg_advisory_xact_lock(lock)))
            yield connection

    @property
    def clock(self) -> sa.ColumnElement[float]:
        """Unix time by the database's clock, the only one that all hosts share."""
        sqlite = "((julianday('now') - 2440587.5) * 86400.0)"
        postgres = "CAST(extract(epoch FROM clock_timestamp()) AS double precision)"
        return sa.literal_column(sqlite if self.is_sqlite else postgres, sa.Double)

    @cached_property
    def queue(self) -> "DBOSClient":
        from dbos import DBOSClient, DBOSPortableJSONSerializer

        return DBOSClient(
            system_database_url=self.secret_url,
            system_database_engine=None if self.is_sqlite else self.engine,
            serializer=DBOSPortableJSONSerializer(),
            # By default it would block for as long as the database is down.
            retry_connection_errors=False,
        )

    def migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.migration import MigrationContext
        from alembic.script import ScriptDirectory

        config = Config()
        folder = Path(__file__).with_name("migrations")
        config.set_main_option("script_location", str(folder).replace("%", "%%"))
        scripts = ScriptDirectory.from_config(config)
        with self._explaining_failure():
            with self.read() as connection:
                stored = MigrationContext.configure(connection).get_current_heads()
            if unknown := set(stored) - {script.revision for script in scripts.walk_revisions()}:
                raise SetupError(
                    f"{self.name} was written by a later release (revision {max(unknown)}). "
                    "Upgrade parity."
                )
            if stored and set(stored) != set(scripts.get_heads()):
                self._check_workers_stopped()
            with self.write() as connection, without_deadline():
                if not self.is_sqlite:
                    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
                config.attributes["connection"] = connection
                command.upgrade(config, "heads")
                # In the same transaction, so that for lack of a key nothing changes.
                encrypted = encrypt_stored(connection)
            if encrypted:
                self._erase_old_text()

    def _check_workers_stopped(self) -> None:
        """An earlier release's worker would go on under its own rules, on tables that it does not
        know. Only time tells a live one from one that was killed."""
        recent = self.clock - workers.c.heartbeat < self._settings.worker_timeout

        def heartbeats() -> dict[str, float]:
            with self.read() as connection:
                query = sa.select(workers.c.id, workers.c.heartbeat).where(recent)
                return {row.id: row.heartbeat for row in connection.execute(query)}

        first = latest = heartbeats()
        if first:
            log.warning(
                "Before the upgrade, waiting to see whether %s has stopped", ", ".join(first)
            )
        while latest:
            time.sleep(0.2)
            latest = {name: beat for name, beat in heartbeats().items() if name in first}
            if live := [name for name in latest if latest[name] != first[name]]:
                raise SetupError(
                    f"The worker {live[0]} of an earlier release still uses {self.name}. Stop "
                    "every process of that release, and then try again."
                )

    @contextmanager
    def _explaining_failure(self) -> Iterator[None]:
        try:
            yield
        except SQLAlchemyError as error:
            raise SetupError(
                f"Cannot use the database {self.name}: {reason(error)}. "
                "Check PARITY_DATABASE_URL or the data folder."
            ) from None

    @without_deadline()
    def _erase_old_text(self) -> None:
        """What a row held before stays in the file until that is written anew."""
        sqlite = ["VACUUM", "PRAGMA wal_checkpoint(TRUNCATE)"]
        with self.read().execution_options(isolation_level="AUTOCOMMIT") as connection:
            for statement in sqlite if self.is_sqlite else ["VACUUM FULL repositories"]:
                connection.exec_driver_sql(statement)


def is_outage(error: BaseException) -> bool:
    """Whether trying again may help: the database is down, locked or out of space."""
    lost = isinstance(error, DBAPIError) and error.connection_invalidated
    return lost or isinstance(error, sa.exc.OperationalError | sa.exc.TimeoutError)


def reason(error: BaseException) -> str:
    """Why a database call failed, without the statement and its values."""
    cause = error.orig if isinstance(error, DBAPIError) else error
    return str(cause).strip().partition("\n")[0].rstrip(".") or type(cause).__name__


def _client_name(pid: int) -> str:
    """Postgres keeps 63 characters of it."""
    return f"parity {pid}@{socket.gethostname()}"[:63]


def _url(settings: Settings) -> sa.URL:
    if settings.database_url is None:
        folder = settings.database_file.parent
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            raise SetupError(
                f"Cannot make the data folder {folder}: {error.strerror}. Name another with "
                "--data-dir or PARITY_DATA_DIR."
            ) from None
        return sa.URL.create("sqlite", database=str(settings.database_file))
    try:
        url = sa.make_url(settings.database_url.get_secret_value())
    except (ArgumentError, ValueError):
        url = sa.URL.create("unknown")
    backend = url.get_backend_name()
    if backend in ("postgres", "postgresql"):
        return url.set(drivername="postgresql+psycopg")
    if backend == "sqlite" and url.database and url.database != ":memory:":
        return sa.URL.create("sqlite", database=str(Path(url.database).absolute()))
    raise SetupError(
        "PARITY_DATABASE_URL is not valid. Write postgresql://user:password@host/database "
        "or sqlite:///path/to/file."
    )


def _sqlite(url: sa.URL) -> sa.Engine:
    engine = sa.create_engine(
        url, connect_args={"timeout": 30}, pool_size=16, max_overflow=-1, hide_parameters=True
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: sqlite3.Connection, _: Any) -> None:
        _use_write_ahead_log(connection)
        connection.execute("PRAGMA foreign_keys=ON")

    return engine


# The switch does not wait for a lock, so it can fail when two processes create the file at once.
@tenacity.retry(
    retry=tenacity.retry_if_exception(
        lambda error: getattr(error, "sqlite_errorcode", None) == sqlite3.SQLITE_BUSY
    ),
    wait=tenacity.wait_fixed(0.1),
    stop=tenacity.stop_after_attempt(50),
    reraise=True,
)
def _use_write_ahead_log(connection: sqlite3.Connection) -> None:
    """In this mode, readers never wait for a writer."""
    connection.execute("PRAGMA journal_mode=WAL")
