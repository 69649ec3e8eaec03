"""Forges' tokens and secrets at rest."""

import json

import pytest
from parity_service.errors import SetupError
from parity_service.forges.repositories import Repository, get_repository, register
from parity_service.process import Process
from parity_service.settings import Settings
from parity_service.startup import open_service
from parity_service.store.backup import back_up, restore
from parity_service.store.vault import stored_secrets

from tests.service.forges.conftest import mock  # noqa: F401
from tests.service.forges.mocks import TOKEN
from tests.service.forges.projects import Project
from tests.service.harness import TINY, Server, parity

OLD, NEW = "a" * 32, "b" * 32
URLS = {"clone_url": "https://forge.test/a/b.git", "api_url": "https://forge.test/api"}
REPOSITORY = Repository(
    name="a/b", forge="gitea", token="plain-token", secret="plain-secret", **URLS
)


def with_keys(service, *keys):
    return open_service(Settings(**dict(service.settings) | {"secret_key": list(keys)}))


def stored(service):
    with service.database.read() as connection:
        return get_repository(connection, "a/b"), stored_secrets(connection)


def add(service):
    with service.database.write() as connection:
        register(connection, REPOSITORY)


def files_with(text, folder):
    return [f.name for f in folder.rglob("*") if f.is_file() and text.encode() in f.read_bytes()]


def test_with_no_key_set_one_is_made_and_is_in_neither_the_database_nor_its_backup(tmp_path):
    running, command = (open_service(Settings(data_dir=tmp_path / "data")) for _ in range(2))
    file = tmp_path / "data/secret.key"
    assert not file.exists()
    add(command)
    assert stored(running)[0] == REPOSITORY
    back_up(running.database, tmp_path / "backup.db")
    assert files_with("plain-", tmp_path) == []
    key = file.read_text().strip()
    assert files_with(key, tmp_path) == ["secret.key"]
    assert file.stat().st_mode & 0o777 == 0o600

    moved = open_service(Settings(data_dir=tmp_path / "moved", secret_key=key))
    restore(moved.database, tmp_path / "backup.db")
    assert stored(moved)[0] == REPOSITORY
    with_keys(running, NEW)
    file.unlink()
    assert stored(with_keys(running, NEW))[0] == REPOSITORY


def test_a_key_is_replaced_in_the_database_and_on_restoring(store, tmp_path):
    add(keyed := with_keys(store, OLD))
    back_up(keyed.database, tmp_path / "backup.db")
    with_keys(store, NEW, OLD)
    repository, texts = stored(with_keys(store, NEW))
    assert repository == REPOSITORY and "plain-" not in str(texts)

    restored = open_service(Settings(data_dir=tmp_path / "restored", secret_key=[NEW, OLD]))
    restore(restored.database, tmp_path / "backup.db")
    assert stored(with_keys(restored, NEW))[0] == REPOSITORY
    assert files_with("plain-", tmp_path) == []


def test_postgres_takes_no_secret_without_a_key(postgres, tmp_path):
    service = open_service(Settings(data_dir=tmp_path, database_url=postgres.new_database()))
    with pytest.raises(SetupError, match="Set PARITY_SECRET_KEY"):
        add(service)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("keys", [[], [NEW]])
def test_on_postgres_a_process_without_the_key_does_not_start_and_loses_nothing(postgres, keys):
    add(service := open_service(Settings(database_url=postgres.new_database(), secret_key=OLD)))
    with pytest.raises(SetupError, match=r"a/b.*PARITY_SECRET_KEY"):
        Process(with_keys(service, *keys), None, None)
    assert stored(with_keys(service, OLD))[0] == REPOSITORY


@pytest.mark.long
def test_a_restore_without_the_key_loses_no_job_and_names_the_repositories(tmp_path, mock):  # noqa: F811
    first = open_service(Settings(data_dir=tmp_path / "first"))
    team = Project(first, None, mock)
    job_id = team.receive(*team.push(team.commit({"parity.yaml": json.dumps(TINY)}))).job_id
    backup = tmp_path / "backup.db"
    assert "secret.key" in parity("backup", backup, data_dir=tmp_path / "first").stdout

    server = Server(tmp_path)
    done = server.command("restore", backup)
    assert done.returncode == 0 and "Restored 1 job" in done.stdout
    assert team.name in done.stdout and "parity repo add" in done.stdout
    with server:
        assert team.name in server.log
        assert server.run(TINY)["verdict"] == "pass"
        assert team.name in server.job(job_id)["progress"]["blocked"]
        again = "repo", "add", "github", team.name, "--clone-url", team.repository.clone_url
        parity(*again, input=TOKEN, **server.settings).check_returncode()
        assert server.finished(job_id)["verdict"] == "pass"
