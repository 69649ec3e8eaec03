"""The forges' settings."""

from pydantic import SecretStr

from ..settings import Variables


class ForgeSettings(Variables):
    webhook_secret: SecretStr | None = None
