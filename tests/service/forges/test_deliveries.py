"""What a delivery sets off, on a server that has no worker."""

import json
import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta
from pathlib import Path
from urllib.parse import urlencode

import pytest
from standardwebhooks.webhooks import Webhook

from tests.service.forges.mocks import TOKEN, MockForge
from tests.service.forges.projects import SECRET, ZEROS, Project, any_commit, signed
from tests.service.forges.stores import CALLBACK_SECRET, store_of
from tests.service.harness import Server, eventually

each_forge = pytest.mark.parametrize("forge", ["github", "gitlab", "gitea"])


@pytest.fixture(scope="module")
def api(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("api"), "--no-worker", webhook_secret=SECRET) as running:
        running.store = store_of(running)
        yield running


@pytest.fixture(scope="module")
def mock():
    """It outlives each test, since statuses go on leaving after one has ended."""
    with MockForge() as running:
        yield running
    assert [text for text in running.violations if "Cannot transition" not in text] == []


@pytest.fixture
def project(api, mock):
    return lambda forge="github", **more: Project(api.store, api.http, mock, forge, **more)


@each_forge
def test_a_push_makes_one_job_and_a_pending_status(api, project, forge):
    team, commit = project(forge), any_commit()
    delivery = team.push(commit)
    with ThreadPoolExecutor(4) as pool:
        answers = list(pool.map(lambda _: team.post(*delivery), range(4)))
    assert sorted(answer.status_code for answer in answers) == [200, 200, 200, 202]
    (job,) = team.jobs()
    assert {answer.json()["job_id"] for answer in answers} == {job["id"]}
    assert (job["commit"], job["branch"], job["state"]) == (commit, "main", "queued")
    assert eventually(lambda: team.states(commit)) == ["pending"]
    assert team.status(commit)["target_url"] == f"{api.url}/jobs/{job['id']}"
    assert api.http.get("/v1/hooks/deliveries").json()[0]["repository"] == team.name
    assert TOKEN not in api.log + api.http.get("/v1/hooks/messages").text


@each_forge
def test_a_wrong_signature_is_refused_before_the_body_is_read(api, project, forge):
    team = project(forge)
    event, payload = team.push(any_commit())
    stored = api.http.get("/v1/hooks/deliveries").json()
    for body in (json.dumps(payload).encode(), b"not JSON", b""):
        right = signed(forge, event, body)
        wrong = [{}, signed(forge, event, body, "other"), dict.fromkeys(right, "é".encode())]
        if forge != "gitlab":
            wrong.append(signed(forge, event, body + b" "))
        for headers in wrong:
            answer = api.http.post(f"/v1/hooks/{forge}", content=body, headers=headers)
            assert (answer.status_code, answer.json()["code"]) == (401, "bad-signature")
    assert api.http.get("/v1/hooks/deliveries").json() == stored


@each_forge
def test_a_repository_takes_only_its_own_secret(project, forge):
    own, other = project(forge, secret="its-own"), project(forge)
    assert own.post(*own.push(any_commit()), SECRET).status_code == 401
    assert other.post(*other.push(any_commit()), "its-own").status_code == 401
    assert own.post(*own.push(any_commit()), "its-own").status_code == 202


def test_githubs_published_signature_is_accepted(api, project):
    project(secret="It's a Secret to Everybody")
    digest = "757107ea0eb2509fc211221cce984b8a37570b6d7586c22c46f4379c8b043e17"
    headers = {"X-Hub-Signature-256": f"sha256={digest}"}
    answer = api.http.post("/v1/hooks/github", content="Hello, World!", headers=headers)
    assert answer.json()["code"] == "bad-payload"


@pytest.mark.parametrize("forge", ["github", "gitea"])
def test_a_form_is_verified_as_its_forge_signs_it(api, project, forge):
    team = project(forge)
    event, payload = team.push(any_commit(), "refs/heads/a+b&é")
    text = json.dumps(payload, ensure_ascii=False).encode()
    form = urlencode({"payload": text}).encode()
    headers = signed(forge, event, text if forge == "gitea" else form)
    assert api.http.post(f"/v1/hooks/{forge}", content=form, headers=headers).status_code == 202
    assert team.jobs()[0]["branch"] == "a+b&é"


def test_a_gitlab_signing_token_needs_a_fresh_signature(api, project):
    team = project("gitlab", secret=CALLBACK_SECRET)
    event, payload = team.push(any_commit())
    assert team.post(event, payload, CALLBACK_SECRET).status_code == 401
    body = json.dumps(payload)
    for age, expected in ((3600, 401), (0, 202)):
        moment = datetime.now(UTC) - timedelta(seconds=age)
        headers = {
            "webhook-id": "one",
            "webhook-timestamp": str(int(moment.timestamp())),
            "webhook-signature": Webhook(CALLBACK_SECRET).sign("one", moment, body),
        }
        answer = api.http.post("/v1/hooks/gitlab", content=body, headers=headers)
        assert answer.status_code == expected


@each_forge
def test_what_runs_nothing_says_why(project, forge):
    team, stranger = project(forge), project(forge)
    stranger.name = "nobody/nothing"
    for delivery, why in (
        (("ping", team.about()), "ping"),
        (("ping", {}), "no repository"),
        (("star", team.about()), "'star' is not a push"),
        (team.push(ZEROS), "deleted"),
        (team.push(ZEROS, "refs/tags/v1"), "deleted"),
        (team.push(any_commit(), "refs/pull/3/head"), "neither a branch nor a tag"),
        (team.request(any_commit(), "close"), "closed"),
        (team.request(any_commit(), "labeled"), "no new code"),
        (stranger.push(any_commit()), "not registered"),
    ):
        answer = team.post(*delivery)
        assert answer.status_code == 200
        assert answer.json()["outcome"] == "ignored"
        assert why in answer.json()["detail"]
    assert team.jobs() == stranger.jobs() == []


@each_forge
def test_a_payload_that_is_not_its_event_is_refused(project, forge):
    team = project(forge)
    for delivery in (
        team.push("--upload-pack=x"),
        team.push(any_commit() + "\n"),
        team.push(any_commit(), "refs/heads/a:refs/heads/b"),
        team.push(any_commit(), "refs/heads/\ud800"),
        team.push(None),
        team.request(any_commit(), number=2**70),
        ("push", []),
    ):
        answer = team.post(*delivery)
        assert (answer.status_code, answer.json()["code"]) == (400, "bad-payload")


def test_a_name_matches_in_any_case_and_only_on_its_forge(project):
    team = project()
    team.name = team.name.upper()
    assert team.deliver(*team.push(any_commit()))["outcome"] == "queued"
    team.forge = "gitea"
    assert "not registered for Gitea" in team.deliver(*team.push(any_commit()))["detail"]


def test_a_tag_runs_its_commit_unless_that_has_run(project):
    team, commit = project(), any_commit()
    for name, outcome in (("v1", "queued"), ("v2", "duplicate")):
        tag = team.push(any_commit(), f"refs/tags/{name}", head_commit={"id": commit})
        assert team.deliver(*tag)["outcome"] == outcome
    assert [job["commit"] for job in team.jobs()] == [commit]


@each_forge
def test_a_newer_commit_cancels_the_older_job(project, forge):
    team, old, new, late = project(forge), any_commit(), any_commit(), any_commit()
    team.deliver(*team.push(old, "refs/heads/faster"))
    assert team.deliver(*team.request(old))["outcome"] == "duplicate"
    team.deliver(*team.request(any_commit(), number=8))
    team.deliver(*team.request(new, "update", second=5, before=late))
    for second in (3, 5):
        assert "late" in team.deliver(*team.request(late, "update", second=second))["detail"]
    assert team.deliver(*team.request(old))["outcome"] == "duplicate"
    found = [(job["pull_request"], job["state"]) for job in team.jobs()]
    assert found == [(7, "cancelled"), (8, "queued"), (7, "queued")]
    eventually(
        lambda: team.states(old) == ["pending", "canceled" if forge == "gitlab" else "error"]
    )
    assert new[:7] in team.status(old)["description"]
    assert team.deliver(*team.request(old, "update", second=9))["outcome"] == "queued"


def test_a_merge_queue_group_runs_once_and_stops_when_it_leaves(project):
    team, commit, ref = project(), any_commit(), "refs/heads/gh-readonly-queue/main/pr-7-abc"
    group = {"head_sha": commit, "head_ref": ref, "base_ref": "refs/heads/main"}

    def deliver(action, **more):
        payload = {"action": action, "merge_group": group, **team.about(), **more}
        return team.deliver("merge_group", payload)["outcome"]

    assert deliver("checks_requested") == "queued"
    assert team.deliver(*team.push(commit, ref))["outcome"] == "duplicate"
    assert eventually(lambda: team.states(commit)) == ["pending"]
    deliver("destroyed", reason="invalidated")
    assert [job["state"] for job in team.jobs()] == ["cancelled"]


@each_forge
def test_a_fork_runs_only_the_commit_that_was_approved(api, project, forge):
    team, first, second, third = project(forge), any_commit(), any_commit(), any_commit()

    def approve(commit):
        query = {"repository": team.name, "commit": commit}
        return api.http.post("/v1/hooks/approvals", params=query).status_code

    assert team.deliver(*team.request(first, fork=True))["outcome"] == "held"
    team.deliver(*team.request(second, "update", second=1, fork=True))
    assert eventually(lambda: team.states(second)) == ["pending"]
    assert "approves" in team.status(second)["description"]
    assert api.http.get("/v1/hooks/approvals").json()[0]["commit"] == second
    assert team.jobs() == []
    assert [approve(c) for c in (first, second[:12], second, second)] == [404, 404, 202, 404]
    assert team.deliver(*team.request(third, "update", second=2, fork=True))["outcome"] == "held"
    team.deliver(*team.request(third, "close", second=3, fork=True))
    assert approve(third) == 404
    found = [(job["commit"], job["branch"], job["state"]) for job in team.jobs()]
    assert found == [(second, "fork:main", "cancelled")]


def test_a_head_that_is_on_no_branch_of_the_repository_counts_as_a_fork(project):
    team = project("gitea")
    for change in ({"repo": None}, {"ref": "refs/pull/7/head"}):
        event, payload = team.request(any_commit())
        payload["pull_request"]["head"] |= change
        assert team.deliver(event, payload)["outcome"] == "held"


def test_a_fork_cannot_touch_the_job_of_a_branch(project):
    team, commit = project(), any_commit()
    team.deliver(*team.push(commit))
    assert team.deliver(*team.request(commit, fork=True))["outcome"] == "duplicate"
    team.deliver(*team.request(any_commit(), "update", second=1, fork=True))
    assert [(job["pull_request"], job["state"]) for job in team.jobs()] == [(None, "queued")]


def test_nothing_is_lost_to_a_full_queue_or_a_killed_server(tmp_path):
    with MockForge() as forge, Server(tmp_path, "--no-worker", max_queued_jobs=1) as server:
        store, first, second = store_of(server), any_commit(), any_commit()
        off = server.http.post("/v1/hooks/github", headers=signed("github", "ping", b"", ""))
        assert (off.status_code, off.json()["code"]) == (403, "hooks-off")
        team = Project(store, server.http, forge, secret=SECRET)
        forge.answer, answer = lambda _: (503, {}, "away"), forge.answer
        job_id = team.deliver(*team.push(first))["job_id"]
        assert team.deliver(*team.push(second))["outcome"] == "deferred"
        eventually(lambda: server.http.get("/v1/hooks/messages").json()[0]["attempts"])
        server.kill()
        forge.answer = answer
        server.start()
        assert eventually(lambda: team.states(first)) == ["pending"]
        server.http.post(f"/v1/jobs/{job_id}/cancel")
        assert eventually(lambda: team.states(second)) == ["pending"]


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak of memory from /proc")
def test_large_deliveries_at_once_take_the_memory_of_one(api, project):
    def peak():
        status = Path(f"/proc/{api.process.pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) * 1024

    event, payload = project().push(any_commit(), commits=["x" * 10**4] * 2400)
    body, before = json.dumps(payload).encode(), peak()

    def post(_):
        return api.http.post(
            "/v1/hooks/github", content=body, headers=signed("github", event, body)
        )

    with ThreadPoolExecutor(6) as pool:
        assert sorted(each.status_code for each in pool.map(post, range(6))) == [200] * 5 + [202]
    assert peak() - before < 4 * len(body)
