"""From a delivery, through a worker, to the commit's verdict on a mock of its forge."""

import json

import pytest
from standardwebhooks.webhooks import Webhook

from tests.service.forges.mocks import TOKEN, Receiver
from tests.service.forges.projects import BROKEN, SECRET, SUITE, Project
from tests.service.forges.stores import CALLBACK_SECRET
from tests.service.harness import TINY, eventually

pytestmark = pytest.mark.long

PEEK = """
import os
from pathlib import Path
from helpers.words import WORD

def optimize(module):
    files = [path.read_text(errors="replace") for path in Path("..").rglob("*") if path.is_file()]
    print(WORD, dict(os.environ), files)
    return module
"""


def settled(team, delivery, commit):
    """The commit's status, once its job's verdict has reached the forge."""
    job_id = team.deliver(*delivery)["job_id"]

    def verdict():
        last = team.states(commit) and team.status(commit)
        return last and last["state"] != "pending" and job_id in last["target_url"] and last

    return eventually(verdict, 240)


@pytest.mark.parametrize(("forge", "red"), [("github", "failure"), ("gitlab", "failed")])
def test_a_commit_turns_green_or_red_and_its_failure_is_new_or_known(gate, mock, forge, red):
    team = Project(gate.store, gate.http, mock, forge)
    sound, broken, untouched = team.commit(SUITE), team.commit(BROKEN), team.commit({"a": "b"})
    assert settled(team, team.push(sound), sound)["description"].startswith("PASS: ")
    assert team.states(sound) == ["pending", "success"]

    status = settled(team, team.request(broken), broken)
    assert status["state"] == red
    assert "(new): " in status["description"]
    assert "at output.LayerNorm" in status["description"]

    settled(team, team.push(broken), broken)
    status = settled(team, team.request(untouched, number=8), untouched)
    assert status["state"] == red
    assert "(known on main): " in status["description"]


def test_a_commit_without_a_suite_is_an_error_with_its_cause(gate, mock):
    team = Project(gate.store, gate.http, mock)
    commit = team.commit({"README": ""})
    status = settled(team, team.push(commit), commit)
    assert status["state"] == "error"
    assert "no parity.yaml" in status["description"]


def test_a_suite_may_use_the_operators_folders(gate, mock):
    (shared := gate.folder / "shared" / "kernel.py").write_text(SUITE["kernel.py"])
    team = Project(gate.store, gate.http, mock)
    commit = team.commit({"parity.yaml": json.dumps({**TINY, "candidate": f"{shared}:optimize"})})
    assert settled(team, team.push(commit), commit)["state"] == "success"


def test_a_job_imports_from_its_checkout_and_finds_no_secret(gate, mock):
    spec = json.dumps({**TINY, "candidate": "peek.py:optimize"})
    files = {"ci/suite.yaml": spec, "ci/peek.py": PEEK, "helpers/words.py": "WORD = 'imported'"}
    with Receiver() as receiver:
        team = Project(gate.store, gate.http, mock, spec="ci/suite.yaml", callback=receiver.url)
        commit = team.commit(files)
        settled(team, team.push(commit), commit)
        (request,) = eventually(lambda: receiver.requests)
    job_id = Webhook(CALLBACK_SECRET).verify(request.body, request.headers)["data"]["id"]
    log = gate.http.get(f"/v1/jobs/{job_id}/log").text
    assert "imported {" in log
    seen = log + gate.log + json.dumps(gate.job(job_id))
    assert [secret for secret in (TOKEN, SECRET, CALLBACK_SECRET) if secret in seen] == []


def test_a_submitted_job_calls_back_only_an_allowed_host(gate):
    with Receiver() as receiver:
        unlisted = {"callback": f"http://localhost:{receiver.port}"}
        refused = gate.http.post("/v1/jobs", json=TINY, params=unlisted)
        assert (refused.status_code, refused.json()["code"]) == (422, "callback-refused")
        job_id = gate.submit(TINY, callback=receiver.url)
        (request,) = eventually(lambda: receiver.requests)
    data = Webhook(CALLBACK_SECRET).verify(request.body, request.headers)["data"]
    assert (data["id"], data["verdict"]) == (job_id, "pass")
