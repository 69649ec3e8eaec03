"""The forges' settings."""

import base64
import re

from pydantic import SecretStr, field_validator

from ..settings import Names, Seconds, Variables

_HOST = re.compile(r"((\*\.)?[a-z0-9_.-]+|\[[0-9a-f:.]+\])(:[0-9]{1,5})?")


class ForgeSettings(Variables):
    #: For each repository that has no secret of its own.
    webhook_secret: SecretStr | None = None
    #: Each is `host`, `host:port` or `*.domain`. With none, there are no callbacks.
    callback_hosts: Names = []
    callback_secret: SecretStr | None = None
    fetch_timeout: Seconds = 300

    @field_validator("callback_hosts")
    @classmethod
    def _hosts(cls, hosts: list[str]) -> list[str]:
        if not all(_HOST.fullmatch(host.lower()) for host in hosts):
            raise ValueError("write host, host:port or *.domain, with no scheme or path")
        return [host.lower() for host in hosts]

    @field_validator("callback_secret")
    @classmethod
    def _standard_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        # Standard Webhooks asks for 24 to 64 bytes.
        found = re.fullmatch(r"whsec_([A-Za-z0-9+/]{32,86})={0,2}", secret.get_secret_value())
        if not found or len(found[1]) % 4 == 1 or len(base64.b64decode(f"{found[1]}==")) > 64:
            raise ValueError("make one with: echo whsec_$(openssl rand -base64 32)")
        return secret
