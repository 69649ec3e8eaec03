"""A commit's code runs outside a sandbox only where that was asked for by name."""

import json
import shutil

import pytest
from parity_service.forges.specs import fetch_specs
from parity_service.jobs.queries import read_job
from parity_service.worker.heartbeat import Heartbeat

from tests.service.forges.projects import SECRET, Project
from tests.service.forges.stores import store_of
from tests.service.forges.test_gate import settled
from tests.service.harness import TINY, Server, parity
from tests.service.jobs.test_routing import CPU

ADD = "repo", "add", "github", "a/b", "--clone-url", "https://forge.test/a/b.git"


@pytest.fixture
def no_bwrap(tmp_path):
    (folder := tmp_path / "bin").mkdir()
    (folder / "git").symlink_to(shutil.which("git"))
    return folder


def test_repo_add_is_refused_unless_the_sandbox_is_off(tmp_path, no_bwrap):
    settings = {"input": "a-token", "data_dir": tmp_path / "data", "PATH": no_bwrap}
    done = parity(*ADD, **settings)
    assert done.returncode == 2
    assert "bubblewrap" in done.stderr and "PARITY_SANDBOX=off" in done.stderr
    assert parity(*ADD, **settings, sandbox="off").returncode == 0


@pytest.mark.long
def test_a_worker_says_so_at_its_start_and_runs_none_of_a_commit(tmp_path, no_bwrap, mock):
    code = f"open({str(ran := tmp_path / 'ran')!r}, 'w').close()\noptimize = lambda module: module"
    spec = json.dumps(TINY | {"candidate": "kernel.py:optimize"})
    with Server(tmp_path, sandbox="auto", webhook_secret=SECRET, PATH=no_bwrap) as server:
        (said,) = (json.loads(line) for line in server.log.splitlines() if "bwrap" in line)
        assert said["level"] == "warning" and "Commits are refused" in said["message"]
        # What counts is the worker, whatever this command's own machine and settings have.
        done = parity(*ADD, input="a-token", data_dir=tmp_path / "data", sandbox="off")
        assert done.returncode == 2 and "No worker has a sandbox" in done.stderr

        team = Project(store_of(server), server.http, mock)
        commit = team.commit({"parity.yaml": spec, "kernel.py": code})
        status = settled(team, team.push(commit), commit)
        assert status["state"] == "error" and "install bubblewrap" in status["description"]
        assert not ran.exists()
        assert server.run(TINY)["verdict"] == "pass"


def test_a_commit_moves_to_a_worker_that_has_a_sandbox(service, mock, tmp_path):
    team, able = Project(service, None, mock), CPU.model_copy(update={"commits": True})
    job_id = team.receive(*team.push(team.commit({"parity.yaml": json.dumps(TINY)}))).job_id
    for name, offer in (("bare", CPU), ("able", able)):
        Heartbeat(service, name, name, offer).beat()
    (folder := tmp_path / "work").mkdir()
    needs = fetch_specs(service, read_job(service, job_id), folder).needs
    assert (needs.forbidden(CPU), needs.forbidden(able)) == (["a sandbox"], [])
