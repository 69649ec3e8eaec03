"""The whole loop against a real Gitea: git push, webhook, fetch, run, commit status."""

import time

import pytest

from tests.service.forges.gitea import running_gitea
from tests.service.forges.projects import BROKEN, SECRET, SUITE, commit_files, git
from tests.service.harness import eventually, parity

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def gitea():
    with running_gitea() as running:
        yield running


class Hosted:
    """A repository on Gitea, set up as docs/ci.md says, with a clone in `folder`."""

    def __init__(self, gitea, gate, folder, name, *, private, content_type, hook=None):
        self.gitea, self.folder, self.name = gitea, folder, f"team/{name}"
        gitea.api("team", "POST", "/user/repos", name=name, private=private, default_branch="main")
        made = gitea.api(
            "team", "POST", "/users/team/tokens", name=name, scopes=["write:repository"]
        )
        self.token = made["sha1"]
        clone = ("--clone-url", f"{gitea.url}/{self.name}.git")
        added = parity("repo", "add", "gitea", self.name, *clone, input=self.token, **gate.settings)
        assert added.returncode == 0, added.stderr
        url = hook or f"{gate.url}/v1/hooks/gitea"
        hook = {"url": url, "content_type": content_type, "secret": SECRET}
        events = ["push", "pull_request"]
        self.api("team", "POST", "/hooks", type="gitea", active=True, events=events, config=hook)

    def api(self, user, method, path, **body):
        return self.gitea.api(user, method, f"/repos/{self.name}{path}", **body)

    def push(self, files, ref="main", user="team", to=None):
        commit = commit_files(self.folder, files)
        git(self.folder, "push", "-q", self.gitea.push_url(user, to or self.name), f"HEAD:{ref}")
        return commit

    def status(self, commit, unless="pending"):
        def latest():
            time.sleep(0.3)  # Each request costs Gitea a git process.
            statuses = self.api("team", "GET", f"/commits/{commit}/status")["statuses"]
            return statuses and statuses[0]["status"] != unless and statuses[0]

        return eventually(latest, 240)


def test_a_sound_kernel_turns_green_and_a_broken_one_red(gitea, gate, tmp_path):
    hosted = Hosted(gitea, gate, tmp_path, "kernels", private=True, content_type="json")
    green = hosted.status(hosted.push(SUITE))
    assert (green["status"], green["context"]) == ("success", "parity")

    broken = hosted.push(BROKEN)
    red = hosted.status(broken)
    assert red["status"] == "failure"
    assert "at output.LayerNorm" in red["description"]
    assert "(new)" in red["description"]

    job = gate.job(red["target_url"].removeprefix(f"{gate.url}/jobs/"))
    assert (job["commit"], job["report"]["diagnosis"]["module"]) == (broken, "output.LayerNorm")
    assert hosted.token not in gate.log + str(job)

    hosted.push({"notes": "1"}, "refs/heads/faster")
    hosted.api("team", "POST", "/pulls", title="Faster", head="faster", base="main")
    newest = hosted.push({"notes": "2"}, "refs/heads/faster")
    assert "(known on main)" in hosted.status(newest)["description"]
    wanted = {"commit": newest, "pull_request": 1}
    eventually(lambda: gate.http.get("/v1/jobs", params=wanted).json()["jobs"])


def test_a_visitors_code_waits_for_approval(gitea, gate, tmp_path):
    hosted = Hosted(gitea, gate, tmp_path, "open", private=False, content_type="form")
    hosted.status(hosted.push(SUITE))
    hosted.api("visitor", "POST", "/forks", name="open")
    forked = hosted.push(BROKEN, user="visitor", to="visitor/open")
    hosted.api("visitor", "POST", "/pulls", title="Faster", head="visitor:main", base="main")
    assert "approves" in hosted.status(forked, unless=None)["description"]

    without_a_fork = hosted.push({"a": "b"}, "refs/for/main/topic", user="visitor")
    assert "approves" in hosted.status(without_a_fork, unless=None)["description"]
    assert len(gate.http.get("/v1/jobs", params={"repository": hosted.name}).json()["jobs"]) == 1

    approval = {"repository": hosted.name, "commit": forked}
    assert gate.http.post("/v1/hooks/approvals", params=approval).status_code == 202
    assert hosted.status(forked)["status"] == "failure"
    assert hosted.status(without_a_fork, unless=None)["status"] == "pending"
