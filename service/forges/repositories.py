"""The repositories that the operator has registered: the only source of URLs and tokens."""

import re
from pathlib import PurePosixPath
from typing import Any

import httpx
import sqlalchemy as sa
from pydantic import Field, SecretStr

from parity.core.errors import shown, unknown_name

from ..errors import ApiError, SetupError
from ..jobs.needs import Label
from ..store.records import Record
from ..store.tables import deliveries, repositories
from ..store.vault import Vault, is_encrypted
from .protocols import FORGES
from .protocols.base import Forge

_NAME = re.compile(r"(?!\.+/)[\w.-]+(/(?!\.+(/|$))[\w.-]+)+", re.ASCII)
_OTHER_CLONE_URL = re.compile(r"(ssh://(\w[\w.-]*@)?\w|\w[\w.-]*@\w[\w.-]*:|file:///|/).*")


class Repository(Record):
    #: As the forge spells it: owner/name, with any subgroups between.
    name: str
    forge: str
    clone_url: str
    api_url: str
    #: With `app_id`, the private key of that GitHub App.
    token: SecretStr
    app_id: str | None = Field(default=None, pattern=r"^[\w.]{1,100}$")
    #: None means that PARITY_WEBHOOK_SECRET is used.
    secret: SecretStr | None = None
    spec: str = "parity.yaml"
    context: str = Field(default="parity", pattern=r"^[ -~]{1,100}$")
    labels: list[Label] = []
    callback: str | None = None
    #: Whether its jobs have the network in the sandbox.
    network: bool = False

    @property
    def key(self) -> str:
        return self.name.lower()

    @property
    def protocol(self) -> Forge:
        return FORGES[self.forge]


def default_api_url(forge: str, name: str, clone_url: str) -> str:
    """Derive the API's URL from a clone URL of the form SITE/OWNER/NAME."""
    found = re.fullmatch(rf"(https?://.+)/{re.escape(name)}(\.git)?/?", clone_url, re.IGNORECASE)
    if found is None:
        raise SetupError(
            f"The clone URL is not an HTTP address that ends in {name}, so it does not say where "
            "the API is. Give --api-url."
        )
    return FORGES[forge].api_url(found[1])


def register(connection: sa.Connection, repository: Repository) -> None:
    """Add the repository, or replace its registration."""
    _check(repository)
    vault = Vault.of(connection)
    columns = repository.model_dump() | {
        "api_url": repository.api_url.rstrip("/"),
        "token": vault.encrypt(repository.token.get_secret_value()),
        "secret": repository.secret and vault.encrypt(repository.secret.get_secret_value()),
    }
    earlier = find_repository(connection, repository.name, lock=True)
    if earlier is None:
        connection.execute(repositories.insert(), columns | {"key": repository.key})
    elif earlier.forge == repository.forge:
        # Keep the name's first spelling, which jobs and their history already use.
        update = repositories.update().where(repositories.c.key == repository.key)
        connection.execute(update.values(columns | {"name": earlier.name}))
    else:
        raise SetupError(
            f"{earlier.name} is registered for {earlier.protocol.title}, and a name can be on only "
            "one forge. Remove it first."
        )


def unregister(connection: sa.Connection, name: str) -> None:
    key = get_repository(connection, name).key
    connection.execute(repositories.delete().where(repositories.c.key == key))
    connection.execute(deliveries.delete().where(sa.func.lower(deliveries.c.repository) == key))


def list_repositories(connection: sa.Connection) -> list[Repository]:
    rows = connection.execute(repositories.select().order_by(repositories.c.key))
    return [_decrypted(connection, row) for row in rows]


def find_repository(connection: sa.Connection, name: str, lock: bool = False) -> Repository | None:
    """With `lock`, its deliveries and approvals wait for this transaction."""
    query = repositories.select().where(repositories.c.key == name.lower())
    row = connection.execute(query.with_for_update() if lock else query).first()
    return None if row is None else _decrypted(connection, row)


def _decrypted(connection: sa.Connection, row: sa.Row[Any]) -> Repository:
    """Without their key, its token and secret stay encrypted. It can still be listed or removed."""
    decrypt = Vault.of(connection).decrypt
    secrets = {"token": decrypt(row.token), "secret": row.secret and decrypt(row.secret)}
    return Repository.model_validate({**row._mapping, **secrets})


def get_repository(connection: sa.Connection, name: str, lock: bool = False) -> Repository:
    if repository := find_repository(connection, name, lock):
        return repository
    known = list(connection.scalars(sa.select(repositories.c.name)))
    missing = f"{shown(name)} is not registered. `parity repo add` registers it."
    raise ApiError(
        404, "no-such-repository", unknown_name("repository", name, known) if known else missing
    )


def own_secrets(connection: sa.Connection, forge: str) -> set[str]:
    query = sa.select(repositories.c.secret).where(repositories.c.forge == forge)
    secrets = map(Vault.of(connection).decrypt, filter(None, connection.scalars(query)))
    return {secret for secret in secrets if not is_encrypted(secret)}


def _check(repository: Repository) -> None:
    if not _NAME.fullmatch(repository.name) or len(repository.name) > 300:
        raise SetupError(f"{shown(repository.name)} is not a repository's name: write owner/name.")
    _check_http(repository.api_url, "API URL")
    if not _OTHER_CLONE_URL.fullmatch(repository.clone_url):
        _check_http(repository.clone_url, "clone URL")
    token = repository.token.get_secret_value()
    if repository.app_id and repository.forge != "github":
        raise SetupError("Only GitHub has Apps. Leave --app-id out.")
    if not repository.app_id and token.startswith("-----BEGIN"):
        raise SetupError("That is a private key. For a GitHub App, give --app-id too.")
    if not repository.app_id and not re.fullmatch("[!-~]+", token):
        raise SetupError("The token is empty, or has characters that no token has. Copy it again.")
    spec = PurePosixPath(repository.spec)
    if spec.is_absolute() or ".." in spec.parts or not spec.name:
        raise SetupError(f"{shown(repository.spec)} is not a file's path inside the repository.")


def _check_http(text: str, what: str) -> None:
    """The URL is left out of the messages, since it may hold a token."""
    try:
        url = httpx.URL(text)
    except httpx.InvalidURL:
        url = httpx.URL()
    if url.scheme not in ("http", "https") or not url.host:
        raise SetupError(f"The {what} is not valid. Write https://host/path.")
    if url.userinfo or url.query or url.fragment:
        raise SetupError(
            f"The {what} has a user, a password or a query in it. Leave that out: the token is "
            "sent in a header."
        )
