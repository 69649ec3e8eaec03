"""Forges' tokens and secrets at rest."""

import pytest
from parity_service.errors import SetupError
from parity_service.forges.repositories import Repository, get_repository, register
from parity_service.process import Process
from parity_service.settings import Settings
from parity_service.startup import open_service
from parity_service.store.backup import back_up, restore
from parity_service.store.vault import stored_secrets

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


def test_earlier_secrets_are_encrypted_once_there_is_a_key_and_in_backups(store, tmp_path):
    with store.database.write() as connection:
        register(connection, REPOSITORY)
    keyed = with_keys(store, OLD)
    back_up(keyed.database, tmp_path / "backup.db")
    repository, texts = stored(keyed)
    assert repository == REPOSITORY and "plain-" not in str(texts)
    assert not [f for f in tmp_path.rglob("*") if f.is_file() and b"plain-" in f.read_bytes()]

    restored = open_service(Settings(data_dir=tmp_path / "restored", secret_key=[NEW, OLD]))
    restore(restored.database, tmp_path / "backup.db")
    assert stored(with_keys(restored, NEW))[0] == REPOSITORY


@pytest.mark.parametrize("keys", [[], [NEW]])
def test_a_service_without_the_key_does_not_start_and_loses_nothing(store, keys):
    with with_keys(store, OLD).database.write() as connection:
        register(connection, REPOSITORY)
    with pytest.raises(SetupError, match="PARITY_SECRET_KEY"):
        Process(with_keys(store, *keys), None, None)
    assert stored(with_keys(store, OLD))[0] == REPOSITORY
