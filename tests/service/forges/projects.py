"""A team's repository: its commits, and the deliveries that its forge would send about them."""

import hmac
import itertools
import json
import os
import subprocess
import uuid
from pathlib import Path

from parity_service.forges.deliveries import receive
from parity_service.forges.repositories import Repository, default_api_url, register
from parity_service.settings import WebhookSettings

from tests.service.forges.mocks import TOKEN

SECRET = "hook-secret-81d2"
ZEROS = "0" * 40
SUITE = {
    p.name: p.read_text()
    for p in (Path(__file__).parents[3] / "examples/ci/repository").glob("*.*")
}
BROKEN = {"kernel.py": SUITE["kernel.py"].replace("correction=0", "correction=1")}
_numbers = itertools.count(1)


def any_commit():
    return os.urandom(20).hex()


def git(folder, *arguments):
    variables = {"PATH": os.environ["PATH"], "HOME": str(folder), "GIT_TERMINAL_PROMPT": "0"}
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    done = subprocess.run(
        ["git", *identity, *arguments], cwd=folder, env=variables, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def commit_files(folder, files):
    """A value is a file's text, a Path for a link to it, or None to delete the file."""
    if not (folder / ".git").exists():
        folder.mkdir(parents=True, exist_ok=True)
        git(folder, "init", "-q", "-b", "main")
    for name, content in files.items():
        path = folder / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.unlink(missing_ok=True)
        if isinstance(content, Path):
            path.symlink_to(content)
        elif content is not None:
            path.write_text(content)
    git(folder, "add", "-A")
    git(folder, "commit", "-q", "--allow-empty", "-m", "Change")
    return git(folder, "rev-parse", "HEAD")


def signature(body, secret=SECRET):
    return hmac.new(secret.encode(), body, "sha256").hexdigest()


def signed(forge, event, body, secret=SECRET):
    """The headers of a delivery."""
    if forge == "gitlab":
        return {"X-Gitlab-Event": event, "X-Gitlab-Token": secret}
    if forge == "gitea":
        return {"X-Gitea-Event": event, "X-Gitea-Signature": signature(body, secret)}
    return {
        "X-GitHub-Event": event,
        "X-GitHub-Delivery": str(uuid.uuid4()),
        "X-Hub-Signature-256": f"sha256={signature(body, secret)}",
    }


class Project:
    """Registered on `mock`. `http` is a client of the service."""

    def __init__(self, service, http, mock, forge="github", **registration):
        self.service, self.http, self.mock, self.forge = service, http, mock, forge
        self.name = f"acme/Kernels-{next(_numbers)}"
        clone_url = f"{mock.url}/{self.name}.git"
        self.repository = Repository(
            **{
                "name": self.name,
                "forge": forge,
                "clone_url": clone_url,
                "api_url": default_api_url(forge, self.name, clone_url),
                "token": TOKEN,
            }
            | registration
        )
        with service.database.write() as connection:
            register(connection, self.repository)

    def commit(self, files):
        return commit_files(self.mock.root / self.name, files)

    def states(self, commit):
        return self.mock.states(self.name, commit)

    def status(self, commit):
        return self.mock.statuses[self.name, commit][-1]

    def jobs(self):
        found = self.http.get("/v1/jobs", params={"repository": self.name}).json()["jobs"]
        return found[::-1]

    def post(self, event, payload, secret=SECRET):
        body = json.dumps(payload).encode()
        headers = signed(self.forge, event, body, secret)
        return self.http.post(f"/v1/hooks/{self.forge}", content=body, headers=headers)

    def deliver(self, event, payload):
        response = self.post(event, payload)
        assert response.is_success, response.text
        return response.json()

    def receive(self, event, payload):
        """Without a server."""
        body, settings = json.dumps(payload).encode(), WebhookSettings(webhook_secret=SECRET)
        headers = {name.lower(): value for name, value in signed(self.forge, event, body).items()}
        return receive(self.service, settings, self.repository.protocol, headers, body)

    def about(self):
        """Its URLs are wrong on purpose: nothing may use them."""
        common = {"default_branch": "main", "clone_url": f"{self.mock.url}/from/payload"}
        if self.forge == "gitlab":
            return {"project": {"id": 1, "path_with_namespace": self.name, **common}}
        return {"repository": {"full_name": self.name, "url": common["clone_url"], **common}}

    def push(self, commit, ref="refs/heads/main", **more):
        payload = {"ref": ref, "before": any_commit(), "after": commit, **self.about(), **more}
        if self.forge == "gitlab":
            return "Push Hook", {"object_kind": "push", **payload}
        return "push", payload

    def request(self, commit, action="open", *, second=0, fork=False, before=None, number=7):
        """`action` is open, update, close, or any other word."""
        if self.forge == "gitlab":
            attributes = {
                "iid": number,
                "action": action,
                "state": "closed" if action == "close" else "opened",
                "oldrev": before or (any_commit() if action == "update" else None),
                "updated_at": f"2026-03-01 10:00:{second:02} UTC",
                "source_project_id": 2 if fork else 1,
                "target_project_id": 1,
                "source_branch": "main" if fork else "faster",
                "target_branch": "main",
                "last_commit": {"id": commit},
            }
            payload = {"object_kind": "merge_request", "object_attributes": attributes}
            return "Merge Request Hook", payload | self.about()
        update = "synchronized" if self.forge == "gitea" else "synchronize"
        head = {"full_name": "visitor/kernels" if fork else self.name}
        return "pull_request", {
            "action": {"open": "opened", "update": update, "close": "closed"}.get(action, action),
            "number": number,
            "before": before,
            "pull_request": {
                "state": "closed" if action == "close" else "open",
                "updated_at": f"2026-03-01T10:00:{second:02}Z",
                "head": {"sha": commit, "ref": "main" if fork else "faster", "repo": head},
                "base": {"ref": "main"},
            },
            **self.about(),
        }
