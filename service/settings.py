"""The service's settings, each read from a `PARITY_*` variable."""

import base64
import ipaddress
import os
import re
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ByteSize,
    Field,
    SecretStr,
    ValidationError,
    field_validator,
)
from pydantic_settings import BaseSettings, NoDecode, SettingsConfigDict

from .errors import SetupError
from .hosts import read_hosts


def _split_on(separators: str) -> BeforeValidator:
    def split(value: object) -> object:
        if isinstance(value, str):
            return [item.strip() for item in re.split(f"[{separators}]", value) if item.strip()]
        return value

    return BeforeValidator(split)


def _long_enough(key: SecretStr) -> SecretStr:
    if len(key.get_secret_value()) < 32:
        raise ValueError("make one with: openssl rand -hex 32")
    return key


Names = Annotated[list[str], NoDecode, _split_on(",")]
#: Each is `host`, `host:port` or `*.domain`.
Hosts = Annotated[Names, AfterValidator(read_hosts)]
Folders = Annotated[list[Path], NoDecode, _split_on(f",{os.pathsep}")]
Seconds = Annotated[float, Field(gt=0, le=10**7)]
Key = Annotated[SecretStr, AfterValidator(_long_enough)]
Size = Annotated[ByteSize, Field(gt=0)]


class Variables(BaseSettings):
    """The base class of every group of settings."""

    model_config = SettingsConfigDict(env_prefix="PARITY_", env_ignore_empty=True, frozen=True)


class Settings(Variables):
    host: str = "127.0.0.1"
    port: int = Field(default=8000, ge=0, le=65535)
    #: The address that users reach the service at, for links and for a proxy's Origin.
    public_url: str | None = Field(default=None, pattern=r"^https?://[^/\s]+(/\S*)?$")
    data_dir: Path = Path(".parity")
    database_url: SecretStr | None = None
    #: How long Postgres may take to answer. Its queries here take milliseconds.
    database_timeout: Seconds = 5
    #: The first encrypts the forges' tokens and secrets. The others are earlier ones.
    secret_key: Annotated[list[Key], NoDecode, _split_on(",")] = []
    #: Whether files attached to a spec are run, which is always in a sandbox.
    run_uploads: bool = False
    #: `auto`: commits from webhooks run in a sandbox, and are refused where there is none.
    sandbox: Literal["auto", "off"] = "auto"
    #: Where a submitted spec may name code and files. Relative paths start at the first.
    allowed_folders: Folders = []
    #: The inference servers that a spec may name.
    allowed_hosts: Hosts = []
    log_format: Literal["auto", "json", "text"] = "auto"
    log_level: Literal["debug", "info", "warning", "error"] = "info"
    retention_days: float = Field(default=0, ge=0, le=36500)

    slots: int = Field(default=1, ge=1, le=256)
    threads: int | None = Field(default=None, ge=1)
    labels: Names = []
    job_timeout: Seconds = 1800
    job_memory: Size | None = None
    #: In a sandbox. Threads count too, and torch and its compiler start a few for each core.
    job_processes: int = Field(default=1024, ge=16)
    job_disk: Size = ByteSize(4 * 2**30)
    #: Extra environment variables to pass to job processes, such as HF_TOKEN.
    job_variables: Names = []
    #: Silence after which a worker counts as dead. It outlasts a database restart or a busy host.
    worker_timeout: Seconds = 30
    #: Touched at each heartbeat, for a container's health check: a worker has no port.
    health_file: Path | None = None
    drain_timeout: float = Field(default=60, ge=0, le=10**7)

    max_queued_jobs: int = Field(default=10_000, ge=1)
    max_case_memory: Size = ByteSize(256 * 2**30)
    max_upload_size: Size = ByteSize(2 * 2**30)
    max_log_size: Size = ByteSize(2**20)

    @property
    def database_file(self) -> Path:
        """The database, unless `database_url` names another."""
        return self.data_dir.expanduser().absolute() / "parity.db"

    @property
    def is_local(self) -> bool:
        """Whether only this machine is meant to reach the service, so that it may need no token."""
        return is_loopback(self.host) and is_loopback(host_name(self.base_url))

    @property
    def base_url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return (self.public_url or f"http://{host}:{self.port}").rstrip("/")


class WebhookSettings(Variables):
    """For webhooks in both directions: deliveries from forges, and callbacks."""

    #: For each repository that has no secret of its own.
    webhook_secret: SecretStr | None = None
    #: An empty list turns callbacks off.
    callback_hosts: Hosts = []
    callback_secret: SecretStr | None = None
    fetch_timeout: Seconds = 300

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


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def host_name(url: str) -> str:
    """Empty if it has none."""
    try:
        return urlsplit(url).hostname or ""
    except ValueError:
        return ""


Group = TypeVar("Group", bound=BaseSettings)


def read_settings(group: type[Group], **options: Any) -> Group:
    """Read settings from the environment. Each of `options` that is not None overrides it."""
    try:
        return group(**{key: value for key, value in options.items() if value is not None})
    except ValidationError as error:
        # Values are left out: any of them may be a secret.
        lines = (
            f"PARITY_{'_'.join(map(str, each['loc'][:1])).upper()} is not valid. {each['msg']}."
            for each in error.errors()
        )
        raise SetupError("\n".join(lines)) from None
