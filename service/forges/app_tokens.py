"""The token for a repository's forge: as registered, or an hour's token of its GitHub App."""

import time
from datetime import datetime

import jwt

from ..errors import ApiError, SetupError
from ..notify.exchange import ask
from ..store.vault import is_encrypted, missing_key
from .repositories import Repository

# A fetch or a status must not outlive the token that it started with.
_SPARE_SECONDS = 600
# GitHub's advice: backdate a minute for clocks that differ, and last at most ten.
_BACKDATED, _LASTS = 60, 540

_minted: dict[tuple[str, ...], tuple[str, float]] = {}


def token_for(repository: Repository) -> str:
    """Raises what `ask` raises, and `ApiError` if the token cannot be decrypted."""
    if is_encrypted(secret := repository.token.get_secret_value()):
        raise ApiError(503, "wrong-secret-key", missing_key([repository.name]))
    if repository.app_id is None:
        return secret
    key = repository.api_url, repository.key, repository.app_id, secret
    if key not in _minted or _minted[key][1] - time.time() < _SPARE_SECONDS:
        _minted[key] = _mint(repository)
    return _minted[key][0]


def app_login(repository: Repository) -> str:
    now = int(time.time())
    claims = {"iat": now - _BACKDATED, "exp": now + _LASTS, "iss": repository.app_id}
    try:
        return jwt.encode(claims, repository.token.get_secret_value(), "RS256")
    except (jwt.PyJWTError, ValueError, TypeError, AttributeError):
        raise SetupError(
            "With --app-id, the token file must be the App's private key: the whole .pem file."
        ) from None


def _mint(repository: Repository) -> tuple[str, float]:
    api, headers = repository.api_url, repository.protocol.api_headers(app_login(repository))
    installation = ask(f"{api}/repos/{repository.name}/installation", headers)["id"]
    rights = {
        "repositories": [repository.name.rpartition("/")[2]],
        "permissions": {"contents": "read", "statuses": "write"},
    }
    made = ask(f"{api}/app/installations/{int(installation)}/access_tokens", headers, rights)
    return made["token"], datetime.fromisoformat(made["expires_at"]).timestamp()
