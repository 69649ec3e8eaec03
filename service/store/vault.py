"""Encrypts the forges' tokens and secrets, under PARITY_SECRET_KEY or a key of its own making."""

import base64
import hashlib
import os
import secrets
import tempfile
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken
from pydantic import SecretStr

from ..errors import SetupError
from .tables import repositories

#: Beside a SQLite database.
KEY_FILE = "secret.key"
# No token has a space.
_PREFIX = "fernet "
_NO_KEY = (
    "On Postgres, repositories' tokens need a key that all processes share. Set PARITY_SECRET_KEY "
    "on each, to the output of: openssl rand -hex 32"
)


def is_encrypted(text: str) -> bool:
    return text.startswith(_PREFIX)


class Vault:
    """The first key encrypts. The others only decrypt, so that a key can be replaced.

    The key in `file` comes last. It is made when something is to be encrypted and there is no key.
    """

    def __init__(self, keys: Sequence[SecretStr], file: Path | None) -> None:
        self._keys, self.file = [key.get_secret_value().encode() for key in keys], file

    @staticmethod
    def of(connection: sa.Connection) -> "Vault":
        vault: Vault = connection.get_execution_options()["vault"]
        return vault

    def encrypt(self, text: str) -> str:
        """Call it in a write transaction, so that no two processes each make a key."""
        if not self._ciphers():
            self._make_key()
        return _PREFIX + self._ciphers()[0].encrypt(text.encode()).decode()

    def decrypt(self, stored: str, *, first_key: bool = False) -> str:
        """As it is, if it is not encrypted or no key fits."""
        for cipher in self._ciphers()[: 1 if first_key else None] if is_encrypted(stored) else ():
            with suppress(InvalidToken):
                return cipher.decrypt(stored.removeprefix(_PREFIX)).decode()
        return stored

    def _ciphers(self) -> list[Fernet]:
        # A key is long and random, so it needs no slow hash.
        digests = (hashlib.sha256(key).digest() for key in (*self._keys, *self._read_key()))
        return [Fernet(base64.urlsafe_b64encode(digest)) for digest in digests]

    def _read_key(self) -> list[bytes]:
        """Anew each time: `parity repo add` may make it while the service runs."""
        try:
            return self.file.read_bytes().split() if self.file else []
        except FileNotFoundError:
            return []
        except OSError as error:
            raise SetupError(f"Cannot read the key in {self.file}: {error.strerror}.") from None

    def _make_key(self) -> None:
        if self.file is None:
            raise SetupError(_NO_KEY)
        folder = self.file.parent
        with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
            print(secrets.token_hex(32), file=file, flush=True)
            # Under sudo, it must still belong to the service's user.
            with suppress(PermissionError):
                os.fchown(file.fileno(), folder.stat().st_uid, -1)
            os.fsync(file.fileno())
        Path(file.name).replace(self.file)


def stored_secrets(connection: sa.Connection) -> list[str]:
    rows = connection.execute(sa.select(repositories.c.token, repositories.c.secret))
    return [text for row in rows for text in row if text]


def encrypt_stored(connection: sa.Connection) -> bool:
    """Bring what is in plain text, or under an earlier key, under the first. True if any was."""
    vault, changed = Vault.of(connection), False
    for stored in set(stored_secrets(connection)):
        text = vault.decrypt(stored)
        if not is_encrypted(text) and vault.decrypt(stored, first_key=True) == stored:
            changed = True
            for column in (repositories.c.token, repositories.c.secret):
                update = repositories.update().where(column == stored)
                connection.execute(update.values({column: vault.encrypt(text)}))
    return changed


def without_key(connection: sa.Connection) -> list[str]:
    """The names of the repositories whose token is under a key that this process lacks."""
    decrypt = Vault.of(connection).decrypt
    query = sa.select(repositories.c.name, repositories.c.token).order_by(repositories.c.key)
    return [name for name, token in connection.execute(query) if is_encrypted(decrypt(token))]


def missing_key(names: Sequence[str]) -> str:
    return (
        f"The key to the tokens of these repositories is missing: {', '.join(names)}. Add each "
        "again with `parity repo add`, or set PARITY_SECRET_KEY to the key that they were stored "
        f"under. If none was set then, it is in {KEY_FILE} in that service's data folder."
    )
