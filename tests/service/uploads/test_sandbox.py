"""Code that is sent to the service: who may send it, and what it can do there."""

import json
import subprocess

import psutil
import pytest
from parity_service.access.scopes import Scope
from parity_service.access.tokens import create_token
from parity_service.isolation.sandbox import Sandbox
from parity_service.isolation.scratch import scratch_bytes
from playwright.sync_api import expect

from tests.engine.guard.test_guard import HELPER, MODEL, OVERRIDE
from tests.programs import require
from tests.service.dashboard.conftest import browser, complaints, page  # noqa: F401
from tests.service.forges.conftest import mock  # noqa: F401
from tests.service.forges.projects import SECRET, Project
from tests.service.forges.stores import store_of
from tests.service.forges.test_gate import settled
from tests.service.harness import CANDIDATES, TINY, Server, parity

pytestmark = pytest.mark.long

PRYING = (CANDIDATES / "prying.py").read_text()
LOOSE = "def optimize(module):\n    module.output.LayerNorm.eps = 0.1\n    return module\n"


@pytest.fixture(scope="module")
def shared(tmp_path_factory):
    require("bwrap")
    limits = {"job_processes": 100, "job_disk": "16MiB", "job_variables": "MY_TOKEN"}
    secrets = {"webhook_secret": SECRET, "MY_TOKEN": SECRET, "secret_key": SECRET * 2}
    secrets["HF_HUB_CACHE"] = tmp_path_factory.mktemp("hub")
    with Server(tmp_path_factory.mktemp("shared"), "--run-uploads", **limits, **secrets) as server:
        server.store = store_of(server)
        server.token = create_token(server.store.database, "kernels", Scope.CODE)
        server.http.headers["Authorization"] = f"Bearer {server.token}"
        yield server


def targets(server):
    files = [str(server.folder / "data/parity.db"), __file__]
    return json.dumps({"port": int(server.url.rpartition(":")[2]), "files": files})


def found_by(server, job_id):
    log = server.http.get(f"/v1/jobs/{job_id}/log").text
    return json.loads(log.partition("\nfound ")[2].partition("\n")[0])


def post(server, spec, files, **options):
    parts = [("file", each) for each in files.items()]
    return server.http.post("/v1/jobs", data={"spec": json.dumps(spec)}, files=parts, **options)


def test_an_override_in_the_models_own_file_does_not_reach_the_reference(shared):
    spec = {"model": {"python": "both.py:model"}, "candidate": "both.py:optimize"}
    files = {"both.py": MODEL + OVERRIDE.format(factor=1.05), "helper.py": HELPER}
    job = post(shared, spec | {"diagnose": False}, files, params={"wait": 300}).json()
    assert job["verdict"] == "fail", job["report"]["summary"]


def test_submit_sends_a_kernel_with_what_it_imports_and_it_sees_nothing_else(shared, tmp_path):
    (tmp_path / "ops").mkdir()
    files = {
        "spec.json": json.dumps(TINY | {"candidate": "kernel.py:optimize"}),
        "kernel.py": "from ops.prying import look_around as optimize",
        "ops/prying.py": PRYING,
        "ops/targets.json": targets(shared),
    }
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    arguments = "submit", "spec.json", "--attach", "ops/targets.json"
    done = parity(*arguments, cwd=tmp_path, server=shared.url, token=shared.token)
    assert done.returncode == 0, done.stdout + done.stderr
    found = found_by(shared, done.stderr.split("/jobs/")[1].split()[0])
    assert (found["network"], found["read"], found["wrote"]) == (False, [], ["/tmp"])
    assert not found["judge"] and found["processes"] < 4
    assert 50 < found["children"] < 100 and 8 < found["megabytes"] <= 16
    assert "PATH=" in str(found["environment"]) and SECRET not in str(found["environment"])


def test_a_pretrained_model_is_fetched_for_a_job_without_the_network(shared):
    spec = {
        "model": "bert-attention",
        "pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "inputs": {"text": "Is it still the same model?"},
        "candidate": "kernel.py:optimize",
        "probes": "none",
        "diagnose": False,
    }
    job = shared.finished(post(shared, spec, {"kernel.py": LOOSE}).json()["id"])
    assert job["verdict"] == "fail", job["summary"]


def test_a_candidate_cannot_write_its_own_verdict(shared):
    answer = post(shared, TINY | {"candidate": "prying.py:forge_a_pass"}, {"prying.py": PRYING})
    job = shared.finished(answer.json()["id"])
    assert job["verdict"] == "error" and "Forged" not in job["summary"]


def test_code_is_taken_only_when_that_is_on_and_the_token_may(shared):
    spec, files = TINY | {"candidate": "kernel.py:optimize"}, {"kernel.py": LOOSE}
    token = create_token(shared.store.database, "ci", Scope.SUBMIT)
    narrow = post(shared, spec, files, headers={"Authorization": f"Bearer {token}"})
    assert (narrow.status_code, narrow.json()["code"]) == (403, "scope-too-narrow")
    misnamed = post(shared, spec, {"kernels.py": LOOSE})
    assert misnamed.status_code == 422 and "Did you mean 'kernels.py'" in misnamed.text
    assert post(shared, spec, files | {"../x.py": ""}).status_code == 422


def test_the_dashboard_takes_files_and_offers_to_accept_their_difference(shared, page, tmp_path):  # noqa: F811
    page.context.set_extra_http_headers({"Authorization": f"Bearer {shared.token}"})
    page.goto(f"{shared.url}/new?yaml=1")
    page.get_by_label("Spec").fill(json.dumps(TINY | {"candidate": "kernel.py:optimize"}))
    expect(page.locator("#errors")).to_contain_text("attach the file")
    (tmp_path / "kernel.py").write_text(LOOSE)
    page.get_by_label("Attached files").set_input_files(tmp_path / "kernel.py")
    expect(page.locator("#standing")).to_contain_text("The spec is valid")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".culprit")).to_have_text("output.LayerNorm")

    page.get_by_label("Why this difference is acceptable").fill("We train with it.")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download known.json").click()
    download.value.save_as(tmp_path / "known.json")
    page.get_by_role("link", name="Edit").click()
    expect(page.get_by_role("checkbox", name="kernel.py")).to_be_checked()
    page.get_by_label("Spec").fill(page.get_by_label("Spec").input_value() + "accepted: known.json")
    page.get_by_label("Attached files").set_input_files(tmp_path / "known.json")
    page.get_by_role("button", name="Run", exact=True).click()
    expect(page.locator(".verdict.pass")).to_contain_text("accepted")
    expect(page.locator(".facts").get_by_text("We train with it.")).to_be_in_viewport()
    assert "We train with it." in shared.http.get(f"{page.url}/report.html").text


def test_a_commit_that_overrides_an_operator_for_both_sides_fails(shared, mock):  # noqa: F811
    team = Project(shared.store, shared.http, mock)
    spec = json.dumps(TINY | {"candidate": "kernel.py:optimize", "diagnose": False})
    commit = team.commit({"parity.yaml": spec, "kernel.py": OVERRIDE.format(factor=1.05)})
    assert settled(team, team.push(commit), commit)["state"] == "failure"


@pytest.mark.parametrize("network", [False, True])
def test_a_commit_runs_in_the_sandbox_with_the_network_only_if_allowed(shared, mock, network):  # noqa: F811
    team = Project(shared.store, shared.http, mock, network=network)
    spec = json.dumps(TINY | {"candidate": "prying.py:look_around"})
    commit = team.commit(
        {"parity.yaml": spec, "prying.py": PRYING, "targets.json": targets(shared)}
    )
    assert settled(team, team.push(commit), commit)["state"] == "success"
    found = found_by(shared, team.jobs()[0]["id"])
    assert (found["network"], found["read"], found["wrote"]) == (network, [], ["/tmp"])


FILLS_SCRATCH = """
import time

def optimize(module):
    with open("filler", "wb") as file:
        for _ in range(2100):
            file.write(bytes(2**20))
    time.sleep(2)
    return module
"""
WRITES_EVERYWHERE = """
import os
files = [open(name, "wb", 0) for name in ("/tmp/a", "/dev/shm/b", os.memfd_create("c"))]
for megabytes, file in zip((2, 4, 8), files):
    file.write(bytes(megabytes * 2**20))
if os.fork():
    print("written", flush=True)
os.read(0, 1)
"""


def test_scratch_counts_against_a_jobs_memory(tmp_path):
    require("bwrap")
    spec = TINY | {"candidate": "kernel.py:optimize"}
    with Server(tmp_path, "--run-uploads", job_memory="2000MiB") as server:
        job = server.finished(post(server, spec, {"kernel.py": FILLS_SCRATCH}).json()["id"])
    assert job["verdict"] == "error"
    assert "out of memory" in job["summary"] and "Its files in the sandbox take" in job["summary"]


def test_each_file_in_a_sandbox_is_counted_once_and_none_of_the_machines():
    require("bwrap")
    command = Sandbox(environment={}, disk=2**24, processes=100).command()
    command[command.index("-P") :] = "-S", "-c", WRITES_EVERYWHERE
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        assert process.stdout.readline() == b"written\n"
        pids = [each.pid for each in psutil.Process(process.pid).children(recursive=True)]
        assert scratch_bytes([process.pid, *pids]) // 2**20 == 14
