"""Encrypts the forges' tokens and secrets, under PARITY_SECRET_KEY."""

import base64
import hashlib
from collections.abc import Sequence
from contextlib import suppress

import sqlalchemy as sa
from cryptography.fernet import Fernet, InvalidToken
from pydantic import SecretStr

from .tables import repositories

# No token has a space.
_PREFIX = "fernet "
NO_KEY = (
    "Repositories' tokens are stored unencrypted. Set PARITY_SECRET_KEY on every process, to the "
    "output of: openssl rand -hex 32"
)
WRONG_KEY = (
    "A repository's token is encrypted under a key that this process lacks. Set PARITY_SECRET_KEY "
    "to that key, or register the repository again."
)


def is_encrypted(text: str) -> bool:
    return text.startswith(_PREFIX)


class Vault:
    """The first key encrypts. The others only decrypt, so that a key can be replaced."""

    def __init__(self, keys: Sequence[SecretStr]) -> None:
        # A key is long and random, so it needs no slow hash.
        digests = (hashlib.sha256(key.get_secret_value().encode()).digest() for key in keys)
        self.ciphers = [Fernet(base64.urlsafe_b64encode(digest)) for digest in digests]

    @staticmethod
    def of(connection: sa.Connection) -> "Vault":
        vault: Vault = connection.get_execution_options()["vault"]
        return vault

    def encrypt(self, text: str) -> str:
        """As it is, if there is no key."""
        return _PREFIX + self.ciphers[0].encrypt(text.encode()).decode() if self.ciphers else text

    def decrypt(self, stored: str, *, first_key: bool = False) -> str:
        """As it is, if it is not encrypted or no key fits."""
        for cipher in self.ciphers[: 1 if first_key else None] if is_encrypted(stored) else ():
            with suppress(InvalidToken):
                return cipher.decrypt(stored.removeprefix(_PREFIX)).decode()
        return stored


def stored_secrets(connection: sa.Connection) -> list[str]:
    rows = connection.execute(sa.select(repositories.c.token, repositories.c.secret))
    return [text for row in rows for text in row if text]


def encrypt_stored(connection: sa.Connection) -> bool:
    """Bring what is in plain text, or under an earlier key, under the first. True if any was."""
    vault, changed = Vault.of(connection), False
    for stored in set(stored_secrets(connection)) if vault.ciphers else ():
        text = vault.decrypt(stored)
        if not is_encrypted(text) and vault.decrypt(stored, first_key=True) == stored:
            changed = True
            for column in (repositories.c.token, repositories.c.secret):
                update = repositories.update().where(column == stored)
                connection.execute(update.values({column: vault.encrypt(text)}))
    return changed
