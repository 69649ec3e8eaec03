"""One way to read and write, on SQLite and on Postgres."""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import sqlalchemy as sa
import tenacity
from sqlalchemy.exc import ArgumentError, DBAPIError, SQLAlchemyError

from ..errors import SetupError
from ..settings import Settings
from .deadline import without_deadline
from .vault import Vault, encrypt_stored

if TYPE_CHECKING:
    from dbos import DBOSClient

#: Keys of Postgres's advisory locks; "pa" in ASCII keeps them apart from other programs'.
MIGRATION_LOCK, DISPATCH_LOCK = 0x7061_0001, 0x7061_0002


class Database:
    def __init__(self, settings: Settings) -> None:
        self.url = _url(settings)
        self.is_sqlite = self.url.get_backend_name() == "sqlite"
        self._settings = settings
        self.engine = _sqlite(self.url) if self.is_sqlite else self.postgres_engine()
        self.engine.update_execution_options(vault=Vault(settings.secret_key))

    def postgres_engine(self) -> sa.Engine:
        try:
            from .postgres import postgres_engine
        except ImportError:
            raise SetupError('Postgres needs its driver: pip install ".[postgres]".') from None
        return postgres_engine(self.url, self._settings)

    @property
    def name(self) -> str:
        """The URL without its password or options."""
        return self.url.set(query={}).render_as_string(hide_password=True)

    @property
    def secret_url(self) -> str:
        return self.url.render_as_string(hide_password=False)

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
        from alembic.util import CommandError

        config = Config()
        folder = Path(__file__).with_name("migrations")
        config.set_main_option("script_location", str(folder).replace("%", "%%"))
        try:
            with self.write() as connection, without_deadline():
                if not self.is_sqlite:
                    connection.exec_driver_sql("SET LOCAL lock_timeout = 0")
                    connection.execute(sa.select(sa.func.pg_advisory_xact_lock(MIGRATION_LOCK)))
                config.attributes["connection"] = connection
                command.upgrade(config, "heads")
            self.encrypt_secrets()
        except CommandError as error:
            raise SetupError(
                f"{self.name} was written by a later release ({error}). Upgrade parity."
            ) from None
        except SQLAlchemyError as error:
            raise SetupError(
                f"Cannot use the database {self.name}: {reason(error)}. "
                "Check PARITY_DATABASE_URL or the data folder."
            ) from None

    def encrypt_secrets(self) -> None:
        """Those from before there was a key, or from before the present one."""
        with self.write() as connection:
            if not encrypt_stored(connection):
                return
        # The old text stays in the file until it is written anew.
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
