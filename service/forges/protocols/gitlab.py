"""GitLab."""

from collections.abc import Callable, Iterator
from typing import Annotated, Any
from urllib.parse import quote, urlencode

from pydantic import AwareDatetime, BeforeValidator
from standardwebhooks.webhooks import EmptyWebhookSecretError, Webhook, WebhookVerificationError

from parity.core.errors import shown

from .base import (
    Change,
    Closed,
    Commit,
    Event,
    Forge,
    Headers,
    Ignored,
    OptionalText,
    Payload,
    Ref,
    RequestNumber,
    Status,
    push_event,
    secrets_equal,
)

_STATES = {"pending": "pending", "pass": "success", "cancelled": "canceled"}
_FIELD_LENGTH = 255
# A commit that stays at the head of a branch collects a pipeline for each scheduled run.
_MOST_PIPELINES = 10
# GitLab lists 20 items on a page unless it is asked for more, and at most 100.
_PAGE, _MOST_PAGES = 100, 5


def _iso(time: object) -> object:
    """Older releases write `2020-06-01 07:24:00 UTC`, or an offset after a space."""
    if isinstance(time, str):
        return time.replace(" UTC", "Z").replace(" +", "+").replace(" -", "-")
    return time


class _Project(Payload):
    default_branch: OptionalText = None


class _Push(Payload):
    ref: Ref
    before: OptionalText = None
    after: Commit
    checkout_sha: Commit | None = None
    project: _Project


class _LastCommit(Payload):
    id: Commit


class _Request(Payload):
    iid: RequestNumber
    action: str | None = None
    state: str = "opened"
    oldrev: OptionalText = None
    updated_at: Annotated[AwareDatetime | None, BeforeValidator(_iso)] = None
    source_project_id: int | None
    target_project_id: int
    source_branch: Ref
    target_branch: Ref
    last_commit: _LastCommit | None = None


class _MergeRequest(Payload):
    object_attributes: _Request


class GitLab(Forge):
    name, title = "gitlab", "GitLab"
    event_header, id_header = "x-gitlab-event", "idempotency-key"
    name_keys = "project", "path_with_namespace"
    git_user = "oauth2"
    description_length = _FIELD_LENGTH
    status_per_ref = True

    def matching_secrets(self, headers: Headers, body: bytes, secrets: set[str]) -> set[str]:
        return {secret for secret in secrets if _sent_with(secret, headers, body)}

    def read(self, event: str, payload: dict[str, Any]) -> Event:
        kind = payload.get("object_kind", event)
        if kind in ("push", "tag_push"):
            push = _Push.model_validate(payload)
            return push_event(
                push.ref, push.checkout_sha or push.after, push.project.default_branch, push.before
            )
        if kind == "merge_request":
            return _merge_request(_MergeRequest.model_validate(payload).object_attributes)
        return Ignored(f"The event {shown(kind)} is not a push or a merge request.")

    def api_url(self, site: str) -> str:
        return f"{site}/api/v4"

    def status_path(self, repository: str, commit: str) -> str:
        return f"/projects/{quote(repository, safe='')}/statuses/{commit}"

    def status_body(self, status: Status) -> dict[str, str]:
        ref = status.ref.removeprefix("refs/heads/").removeprefix("refs/tags/")
        optional = {"ref": ref, "target_url": status.url}
        return {
            "state": _STATES.get(status.outcome, "failed"),
            "name": status.context,
            "description": status.description,
        } | {key: value for key, value in optional.items() if len(value) <= _FIELD_LENGTH}

    def status_posts(
        self, path: str, body: dict[str, Any], get: Callable[[str], Any]
    ) -> list[tuple[str, dict[str, Any]]]:
        """A status joins the commit's pipelines. In one of its own, it would hide or be hidden by
        theirs, since a merge request looks only at its latest."""
        project, _, commit = path.rpartition("/statuses/")
        pipelines = [
            each
            for each in _every_page(get, f"{project}/pipelines", sha=commit)
            if each["ref"] == body.get("ref") or each["ref"].startswith("refs/merge-requests/")
        ][:_MOST_PIPELINES]
        for request in _every_page(get, f"{project}/repository/commits/{commit}/merge_requests"):
            if (request["state"], request["sha"]) == ("opened", commit):
                # A pipeline for the merged result is listed under another commit.
                found = get(f"{project}/merge_requests/{int(request['iid'])}")
                head = found and found.get("head_pipeline")
                if head and head["ref"].endswith(f"merge-requests/{request['iid']}/merge"):
                    pipelines.append(head)
        return [
            (f"{project}/statuses/{p['sha']}", body | {"pipeline_id": p["id"], "ref": p["ref"]})
            for p in pipelines
        ] or [(path, body)]

    def fetch_url(self, clone_url: str) -> str:
        """Without `.git` GitLab redirects, and a fetch that carries a token follows no redirect."""
        is_http = clone_url.startswith(("http://", "https://"))
        return clone_url.rstrip("/").removesuffix(".git") + ".git" if is_http else clone_url

    def is_duplicate_status(self, code: int, reply: str) -> bool:
        return code == 400 and "Cannot transition status via :enqueue" in reply


def _every_page(get: Callable[[str], Any], path: str, **query: str) -> Iterator[Any]:
    for page in range(1, _MOST_PAGES + 1):
        items = get(f"{path}?{urlencode(query | {'per_page': _PAGE, 'page': page})}")
        yield from items
        if len(items) < _PAGE:
            return


def _sent_with(secret: str, headers: Headers, body: bytes) -> bool:
    """A secret that starts with `whsec_` must sign the body. It never counts as a plain token."""
    if not secret.startswith("whsec_"):
        return secrets_equal(secret, headers.get("x-gitlab-token", ""))
    try:
        Webhook(secret).verify(body, dict(headers), json_parse=False)
    except (WebhookVerificationError, EmptyWebhookSecretError, ValueError):
        return False
    return True


def _merge_request(request: _Request) -> Event:
    updated_at = request.updated_at.timestamp() if request.updated_at else 0
    if request.state in ("closed", "merged") or request.action in ("close", "merge"):
        return Closed(request.iid, updated_at)
    new_code = request.action in ("open", "reopen") or (
        request.action == "update" and request.oldrev
    )
    if not new_code or request.last_commit is None:
        return Ignored(f"The merge request's action {shown(request.action)} brings no new code.")
    fork = request.source_project_id != request.target_project_id
    own_ref = f"refs/heads/{request.source_branch}"
    return Change(
        commit=request.last_commit.id,
        branch=request.source_branch,
        ref=f"refs/merge-requests/{request.iid}/head" if fork else own_ref,
        base_branch=request.target_branch,
        pull_request=request.iid,
        fork=fork,
        updated_at=updated_at,
        replaces=request.oldrev,
    )
