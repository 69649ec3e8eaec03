"""The interface of a forge, and the common events that each forge's payloads become."""

import hmac
import io
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal
from urllib.parse import unquote_to_bytes

from pydantic import BaseModel, ConfigDict, Field

Commit = Annotated[str, Field(pattern="^([0-9a-f]{40}|[0-9a-f]{64})$")]
#: Excludes the characters that git forbids in a ref, which would change a refspec's meaning.
Ref = Annotated[str, Field(pattern=r"^[^\x00-\x20\x7f:*?\[\\^~]+$", max_length=1000)]
#: A value that is only compared, and that some forges leave empty.
OptionalText = Annotated[str | None, Field(max_length=1000)]
RequestNumber = Annotated[int, Field(ge=0, lt=2**53)]
#: By lower-case name.
Headers = Mapping[str, str]
#: A verdict, or where a job that has none stands.
StatusOutcome = Literal["pending", "pass", "fail", "error", "inconclusive", "cancelled"]


class Payload(BaseModel):
    """The few fields that are read from a payload. None of them is a URL."""

    model_config = ConfigDict(frozen=True)


class Change(Payload):
    """A commit to test."""

    commit: Commit
    #: None for a tag.
    branch: str | None
    #: The ref of the registered repository that leads to the commit.
    ref: str
    #: The branch whose results decide whether a failure is new.
    base_branch: str | None
    pull_request: int | None = None
    #: Whether it was written by someone who cannot push to the repository.
    fork: bool = False
    #: Puts a pull request's deliveries in order.
    updated_at: float = 0
    #: Where its branch was before.
    replaces: str | None = None


@dataclass(frozen=True)
class Ignored:
    reason: str


@dataclass(frozen=True)
class Closed:
    pull_request: int
    updated_at: float


@dataclass(frozen=True)
class Dequeued:
    """A merge queue's group that will never be merged."""

    commit: str


Event = Change | Closed | Dequeued | Ignored


@dataclass(frozen=True, kw_only=True)
class Status:
    outcome: StatusOutcome
    description: str
    url: str
    context: str
    ref: str


class Forge(ABC):
    name: str
    title: str
    #: The headers with the event's name and the delivery's id.
    event_header: str
    id_header: str
    #: The two keys that lead from a payload to its repository's name.
    name_keys: tuple[str, str]
    #: The user name that git sends, with the token as its password.
    git_user: str
    description_length: int
    #: Whether one commit has a separate status on each ref.
    status_per_ref = False

    @abstractmethod
    def matching_secrets(self, headers: Headers, body: bytes, secrets: set[str]) -> set[str]:
        """Those of `secrets` that the delivery's signature or token matches."""

    @abstractmethod
    def read(self, event: str, payload: dict[str, Any]) -> Event:
        """Raises pydantic's `ValidationError` for a payload that is not what `event` promises."""

    @abstractmethod
    def api_url(self, site: str) -> str:
        """The API's URL, for the forge whose web pages are at `site`."""

    @abstractmethod
    def status_path(self, repository: str, commit: str) -> str: ...

    @abstractmethod
    def status_body(self, status: Status) -> dict[str, str]: ...

    def status_posts(
        self, path: str, body: dict[str, Any], get: Callable[[str], Any]
    ) -> list[tuple[str, dict[str, Any]]]:
        """Where a status goes, as it is about to be sent. `get` reads a path of the API."""
        return [(path, body)]

    def fetch_url(self, clone_url: str) -> str:
        return clone_url

    def repository_name(self, payload: dict[str, Any]) -> str | None:
        outer, inner = self.name_keys
        name = part.get(inner) if isinstance(part := payload.get(outer), dict) else None
        return name if isinstance(name, str) else None

    def api_headers(self, token: str) -> dict[str, str]:
        return {"Authorization": f"Bearer {token}"}

    def is_duplicate_status(self, code: int, reply: str) -> bool:
        """Whether an error reply only says that the commit has this status already."""
        return False


def push_event(
    ref: str, commit: str, default_branch: str | None, before: str | None = None
) -> Event:
    if not commit.strip("0"):
        return Ignored(f"{ref} was deleted, so there is nothing to test.")
    if not ref.startswith(("refs/heads/", "refs/tags/")):
        return Ignored(f"{ref} is neither a branch nor a tag.")
    branch = ref.removeprefix("refs/heads/") if ref.startswith("refs/heads/") else None
    replaces = before if branch and before and before.strip("0") else None
    return Change(
        commit=commit, branch=branch, ref=ref, base_branch=default_branch, replaces=replaces
    )


def json_text(body: bytes) -> bytes:
    """The JSON in a body that is either that, or a form with a field called `payload`."""
    if re.match(rb"\s*[{\[]", body) or not (field := re.search(rb"(?:^|&)payload=([^&]*)", body)):
        return body
    # In pieces, since decoding takes 80 times the size of what it is given. None splits a %XX.
    text = io.BytesIO()
    for piece in re.compile(rb"(?s).{1,65536}[^%]{0,2}").finditer(body, *field.span(1)):
        text.write(unquote_to_bytes(piece[0].replace(b"+", b" ")))
    return text.getvalue()


def secrets_equal(expected: str, received: str) -> bool:
    """Compare in constant time. A header's value arrives as bytes decoded as Latin-1."""
    return hmac.compare_digest(_bytes(expected), received.encode("latin-1", errors="replace"))


def hmac_matches(signature: str, content: bytes, secrets: set[str]) -> set[str]:
    """The secrets under which `signature` is the hexadecimal HMAC-SHA256 of `content`."""
    return {
        s
        for s in secrets
        if secrets_equal(hmac.digest(_bytes(s), content, "sha256").hex(), signature)
    }


def _bytes(secret: str) -> bytes:
    return secret.encode(errors="surrogateescape")
