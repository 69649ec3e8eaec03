"""What an upgrade keeps, what it takes away, and when it must wait."""

import sqlite3
import threading
from contextlib import closing
from pathlib import Path

import parity_service.store
import pytest
import sqlalchemy as sa
from alembic import command
from alembic.config import Config
from parity_service.errors import SetupError
from parity_service.forges.repositories import list_repositories
from parity_service.settings import Settings
from parity_service.startup import open_service
from parity_service.store.backup import back_up, restore
from parity_service.store.database import Database
from parity_service.store.tables import metadata, workers

from tests.service.forges.mocks import TOKEN
from tests.service.forges.projects import SECRET
from tests.service.harness import SECRET_KEY
from tests.service.store.releases import RELEASES, unpack

OLD_REPOSITORY = """
    INSERT INTO repositories (key, name, forge, clone_url, api_url, token, spec, context, labels)
    VALUES ('a/old', 'a/old', 'gitea', '/a', 'https://forge.test', 'plain', 'a.yaml', 'a', '[]')
"""


def migrate_to(revision, settings, *statements):
    config, database = Config(), Database(settings)
    folder = Path(parity_service.store.__file__).with_name("migrations")
    config.set_main_option("script_location", str(folder))
    with database.write() as connection:
        config.attributes["connection"] = connection
        command.upgrade(config, revision)
        for statement in statements:
            connection.exec_driver_sql(statement)
    database.engine.dispose()


def rows(file, table, columns):
    with closing(sqlite3.connect(file)) as database:
        names = ", ".join(f'"{name}"' for name in columns)
        return database.execute(f"SELECT {names} FROM {table} ORDER BY 1, 2").fetchall()


def assert_whole(released, service, file):
    """Every value that the release stored is there; secrets, once they are decrypted."""
    back_up(service.database, file)
    for table in set(metadata.tables) - {"workers"}:
        with closing(sqlite3.connect(released)) as database:
            columns = [row[1] for row in database.execute(f"PRAGMA table_info({table})")]
        changed = ("token", "secret") if table == "repositories" else ("workflow_id",)
        if kept := [name for name in columns if name not in changed]:
            assert rows(file, table, kept) == rows(released, table, kept), table
    with service.database.read() as connection:
        first, second = list_repositories(connection)
    assert (first.token.get_secret_value(), first.secret.get_secret_value()) == (TOKEN, SECRET)
    assert (second.token.get_secret_value(), second.secret) == (TOKEN, None)
    assert (first.network, second.network) == (False, True)
    assert len(rows(file, "pull_requests", ["repository", "number"])) == 1
    assert not [secret for secret in (TOKEN, SECRET) if secret.encode() in file.read_bytes()]


def test_a_released_database_opens_whole_and_keeps_no_plain_secret(tmp_path):
    released = unpack(RELEASES[1], tmp_path / "released") / "parity.db"
    service = open_service(Settings(data_dir=(data := unpack(RELEASES[1], tmp_path / "data"))))
    assert_whole(released, service, tmp_path / "backup.db")
    assert TOKEN.encode() in released.read_bytes()
    assert not [file for file in data.iterdir() if TOKEN.encode() in file.read_bytes()]


def test_a_released_backup_is_restored_whole(store, tmp_path):
    released = unpack(RELEASES[1], tmp_path / "released", "backup.db") / "backup.db"
    assert restore(store.database, released) == 5
    assert_whole(released, store, tmp_path / "again.db")


@pytest.mark.parametrize("through", ["0002", "0005"])
@pytest.mark.parametrize("kind", ["sqlite with jobs", "sqlite", "postgres"])
def test_a_repository_that_never_asked_for_the_network_loses_it(
    request, tmp_path, caplog, kind, through
):
    url = request.getfixturevalue("postgres").new_database() if kind == "postgres" else None
    folder = unpack(RELEASES[0], tmp_path / "data") if "jobs" in kind else tmp_path
    settings = Settings(data_dir=folder, database_url=url, secret_key=[SECRET_KEY])
    migrate_to("0002", settings, OLD_REPOSITORY)
    migrate_to(through, settings)
    with open_service(settings).database.read() as connection:
        assert [each.network for each in list_repositories(connection)] == [False]
    assert "a/old" in caplog.text and "--network" in caplog.text


def test_postgres_with_plain_secrets_is_not_upgraded_without_a_key(postgres):
    settings = Settings(database_url=postgres.new_database())
    migrate_to("0005", settings, OLD_REPOSITORY)
    with pytest.raises(SetupError, match="Set PARITY_SECRET_KEY"):
        open_service(settings)
    with Database(settings).read() as connection:
        assert connection.scalar(sa.text("SELECT version_num FROM alembic_version")) == "0005"


def test_an_upgrade_is_refused_under_a_live_worker_and_goes_on_once_it_is_dead(tmp_path):
    settings = Settings(data_dir=unpack(RELEASES[1], tmp_path / "data"), worker_timeout=2)
    old, killed = Database(settings), threading.Event()
    with old.write() as connection:
        row = {"host": "", "pool": "", "offer": {}, "draining": False, "started_at": sa.func.now()}
        connection.execute(workers.insert().values(id="old", heartbeat=old.clock + 600, **row))

    def beat():
        while not killed.wait(0.05):
            with old.write() as connection:
                connection.execute(workers.update().values(heartbeat=workers.c.heartbeat + 1))

    (beating := threading.Thread(target=beat)).start()
    try:
        with pytest.raises(SetupError, match="worker old of an earlier release"):
            open_service(settings)
    finally:
        killed.set()
        beating.join()
    assert not (settings.data_dir / "secret.key").exists()
    with old.write() as connection:
        connection.execute(workers.update().values(heartbeat=old.clock - 1.5))
    open_service(settings)
    assert (settings.data_dir / "secret.key").exists()
