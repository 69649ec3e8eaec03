"""GitHub, with its Enterprise Cloud and Server."""

from typing import Any

from pydantic import AwareDatetime

from parity.core.errors import shown

from .base import (
    Change,
    Closed,
    Commit,
    Dequeued,
    Event,
    Forge,
    Headers,
    Ignored,
    OptionalText,
    Payload,
    Ref,
    RequestNumber,
    Status,
    hmac_matches,
    push_event,
)

# `synchronized` is Gitea's spelling.
_NEW_CODE = ("opened", "reopened", "synchronize", "synchronized", "ready_for_review")
_STATES = {"pending": "pending", "pass": "success", "fail": "failure"}


class _Repository(Payload):
    full_name: str
    default_branch: OptionalText = None


class _HeadCommit(Payload):
    id: Commit


class _Push(Payload):
    ref: Ref
    before: OptionalText = None
    after: Commit
    head_commit: _HeadCommit | None = None
    repository: _Repository


class _RepositoryName(Payload):
    full_name: str


class _HeadBranch(Payload):
    sha: Commit
    ref: Ref
    repo: _RepositoryName | None = None


class _BaseBranch(Payload):
    ref: Ref


class _State(Payload):
    state: str = "open"
    updated_at: AwareDatetime | None = None


class _AnyPullRequest(Payload):
    """Only the fields that a closed pull request is sure to have: its head may be gone."""

    number: RequestNumber
    pull_request: _State


class _Request(Payload):
    head: _HeadBranch
    base: _BaseBranch


class _PullRequest(Payload):
    number: RequestNumber
    before: OptionalText = None
    pull_request: _Request
    repository: _RepositoryName


class _Group(Payload):
    head_sha: Commit
    head_ref: Ref
    base_ref: Ref


class _MergeGroup(Payload):
    merge_group: _Group


class GitHub(Forge):
    name, title = "github", "GitHub"
    event_header, id_header = "x-github-event", "x-github-delivery"
    name_keys = "repository", "full_name"
    git_user = "x-access-token"
    description_length = 140

    def matching_secrets(self, headers: Headers, body: bytes, secrets: set[str]) -> set[str]:
        method, _, signature = headers.get("x-hub-signature-256", "").partition("=")
        return hmac_matches(signature, body, secrets) if method == "sha256" else set()

    def read(self, event: str, payload: dict[str, Any]) -> Event:
        if event == "push":
            return _push(_Push.model_validate(payload))
        if event == "pull_request":
            return _pull_request(payload)
        if event == "merge_group":
            return _merge_group(payload)
        if event == "ping":
            return Ignored("This ping arrived and its signature is right. A ping runs nothing.")
        if event == "delete":
            return Ignored("A branch or tag was deleted, so there is nothing to test.")
        return Ignored(f"The event {shown(event)} is not a push, a pull request or a merge group.")

    def api_url(self, site: str) -> str:
        host = site.lower().removeprefix("https://").removeprefix("www.")
        hosted = host == "github.com" or host.endswith(".ghe.com")
        return f"https://api.{host}" if hosted else f"{site}/api/v3"

    def api_headers(self, token: str) -> dict[str, str]:
        return super().api_headers(token) | {"Accept": "application/vnd.github+json"}

    def status_path(self, repository: str, commit: str) -> str:
        return f"/repos/{repository}/statuses/{commit}"

    def status_body(self, status: Status) -> dict[str, str]:
        return {
            "state": _STATES.get(status.outcome, "error"),
            "context": status.context,
            "description": status.description,
            "target_url": status.url,
        }


def _push(push: _Push) -> Event:
    # For an annotated tag, `after` is the tag's own object.
    tagged = push.head_commit if push.ref.startswith("refs/tags/") else None
    commit = tagged.id if tagged and push.after.strip("0") else push.after
    return push_event(push.ref, commit, push.repository.default_branch, push.before)


def _pull_request(payload: dict[str, Any]) -> Event:
    if (action := payload.get("action")) not in (*_NEW_CODE, "closed"):
        return Ignored(f"The pull request's action {shown(action)} brings no new code.")
    known = _AnyPullRequest.model_validate(payload)
    updated_at = time.timestamp() if (time := known.pull_request.updated_at) else 0
    if action == "closed" or known.pull_request.state != "open":
        return Closed(known.number, updated_at)
    event = _PullRequest.model_validate(payload)
    request, head = event.pull_request, event.pull_request.head
    same_repo = head.repo is not None and head.repo.full_name == event.repository.full_name
    return Change(
        commit=head.sha,
        branch=head.ref,
        ref=f"refs/pull/{event.number}/head",
        base_branch=request.base.ref,
        pull_request=event.number,
        # With Gitea's AGit flow any reader can push to refs/for/BRANCH. That opens a pull request
        # whose head is in the repository itself, but on no branch.
        fork=not same_repo or head.ref.startswith("refs/"),
        updated_at=updated_at,
        replaces=event.before,
    )


def _merge_group(payload: dict[str, Any]) -> Event:
    action = payload.get("action")
    if action not in ("checks_requested", "destroyed") or payload.get("reason") == "merged":
        return Ignored(f"The merge group's action {shown(action)} asks for no check.")
    group = _MergeGroup.model_validate(payload).merge_group
    if action == "destroyed":
        return Dequeued(group.head_sha)
    branch = group.head_ref.removeprefix("refs/heads/")
    return push_event(
        f"refs/heads/{branch}", group.head_sha, group.base_ref.removeprefix("refs/heads/")
    )
