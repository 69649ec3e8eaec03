"""What a job does to its own process stays there."""

import json
import sqlite3
from contextlib import closing

import psutil
import pytest

from tests.service.harness import CANDIDATES, TINY, Server, eventually, misbehaving
from tests.service.worker.cluster import GATED, Gate, is_running

pytestmark = pytest.mark.long

SECRETS = {"webhook_secret": "s3cret-1", "HF_TOKEN": "s3cret-2", "MY_FORGE": "s3cret-3"}


@pytest.fixture(scope="module")
def gate(tmp_path_factory):
    return Gate(tmp_path_factory.mktemp("gate"))


@pytest.fixture(scope="module")
def limited(tmp_path_factory, gate):
    limits = {"job_timeout": 10, "job_memory": "1200MiB", "max_log_size": 50_000}
    with Server(tmp_path_factory.mktemp("limited"), **limits, **SECRETS, **gate.settings) as server:
        yield server


def log_of(server, job):
    return server.http.get(f"/v1/jobs/{job['id']}/log").text


@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("segfault", "crashed (SIGSEGV)"),
        ("exit_quietly", "exited with status 0"),
        ("breaks_the_device", "illegal memory access"),
        ("hang", "time limit of 10 s"),
        ("eat_memory", "PARITY_JOB_MEMORY"),
    ],
)
def test_a_death_is_an_error_with_side_and_stage_and_the_other_cases_run(limited, fault, words):
    candidates = ["fused", f"{CANDIDATES}/misbehaving.py:{fault}", "sdpa"]
    job = limited.run({**TINY, "candidate": candidates})
    cases = job["report"]["cases"]
    assert (job["verdict"], [case["verdict"] for case in cases]) == (
        "error",
        ["pass", "error", "pass"],
    )
    assert cases[1]["error"]["side"] == "candidate"
    assert "forward" in cases[1]["error"]["stage"]
    assert words in cases[1]["error"]["message"]
    if fault == "segfault":
        assert "misbehaving.py" in log_of(limited, job)


def test_a_crash_during_diagnosis_leaves_the_failure_standing(limited):
    [case] = limited.run(misbehaving("wrong_and_crashes_when_shrunk"))["report"]["cases"]
    assert case["verdict"] == "fail"
    assert "Diagnosis was cut short. The process crashed" in case["notes"][-1]


def test_a_search_that_is_out_of_time_or_cancelled_keeps_what_it_found(limited, gate):
    spec = misbehaving("hangs_in_the_search", probes="auto")
    [case] = limited.run(spec)["report"]["cases"]
    assert case["verdict"] == "error"
    assert "time limit" in case["error"]["message"]
    assert "Until it was stopped: misbehaving.py:hangs_in_the_search matches" in case["notes"][0]

    job_id = limited.submit(spec)
    eventually(lambda: any(a["first_verdict"] for a in limited.job(job_id)["progress"]["running"]))
    limited.http.post(f"/v1/jobs/{job_id}/cancel")
    [case] = limited.http.get(f"/v1/jobs/{job_id}/cases").json()
    assert case["verdict"] == "inconclusive"
    assert "stopped before the search had ended" in case["summary"]


def test_a_case_estimated_past_the_workers_memory_is_refused(limited):
    response = limited.http.post(
        "/v1/jobs", json={**TINY, "inputs": {"batch": 256, "seq_len": 512}}
    )
    assert response.status_code == 422
    assert "PARITY_JOB_MEMORY" in response.json()["detail"]


def test_jobs_that_run_at_once_have_different_slots(tmp_path):
    gate = Gate(tmp_path / "gate")
    with Server(tmp_path, slots=2, **gate.settings) as server:
        jobs = [server.submit(misbehaving("show_slot")) for _ in range(2)]
        gate.next_arrival(), gate.next_arrival()
        gate.open()
        logs = [log_of(server, server.finished(job)).splitlines()[0] for job in jobs]
    assert sorted(logs) == ["slot 0", "slot 1"]


def test_a_lone_surrogate_does_not_hide_a_message(limited):
    job = limited.run(misbehaving("raises_a_surrogate"))
    assert "no kernel for" in job["report"]["cases"][0]["error"]["message"]
    assert "no kernel for" in limited.http.get(f"/jobs/{job['id']}").text


def test_a_global_patch_ends_with_its_job(limited):
    assert limited.run(misbehaving("patch_torch"))["verdict"] == "error"
    assert limited.run(TINY)["verdict"] == "pass"


def test_a_job_starts_in_an_empty_folder_with_no_secret(limited):
    text = log_of(limited, limited.run(misbehaving("show_surroundings")))
    seen = json.loads(text.splitlines()[0])
    assert seen["files"] == []
    assert {"PATH", "GATE"} <= set(seen["environment"])
    assert "s3cret" not in text
    assert "PARITY_DATA_DIR" not in seen["environment"]


def test_the_log_has_all_output_up_to_its_limit(limited):
    text = log_of(limited, limited.run(misbehaving("chatter")))
    assert "from Python\nfrom C \ufffd\ufffd\n" in text
    text = log_of(limited, limited.run(misbehaving("flood")))
    assert len(text.encode()) < 50_100
    assert text.startswith("[Earlier output is left out: the limit is 50,000 bytes.]")
    assert text.splitlines()[-1].startswith("19999 ")


def test_a_killed_warm_parent_takes_its_job_with_it_and_is_replaced(limited, gate):
    (gate.folder / "stay-in-group").touch()
    job_id = limited.submit(GATED)
    processes = gate.next_arrival()
    psutil.Process(processes[0]).parent().kill()
    assert limited.finished(job_id)["verdict"] == "error"
    eventually(lambda: not any(map(is_running, processes)))
    assert limited.run(TINY)["verdict"] == "pass"


def test_accepted_jobs_survive_a_kill_and_keep_the_results_they_had(limited, gate):
    gate.close()
    running = limited.submit({**TINY, "candidate": ["fused", GATED["candidate"]]})
    queued = limited.submit(TINY)
    processes = gate.next_arrival()
    [first] = eventually(lambda: limited.http.get(f"/v1/jobs/{running}/cases").json())
    limited.kill()
    eventually(lambda: not any(map(is_running, processes)))
    gate.open()
    limited.start()
    assert [limited.finished(job_id)["verdict"] for job_id in (running, queued)] == ["pass"] * 2
    assert limited.http.get(f"/v1/jobs/{running}/cases").json()[0] == first


def test_a_job_that_outlasts_the_drain_is_given_back_with_no_start_counted(limited, gate):
    gate.close()
    job_id = limited.submit(GATED)
    processes = gate.next_arrival()
    limited.stop()
    assert limited.process.returncode == 0
    eventually(lambda: not any(map(is_running, processes)))
    with closing(sqlite3.connect(limited.folder / "data/parity.db")) as database:
        shards = database.execute("SELECT job_id, workflow_id FROM shards").fetchall()
    assert shards == [(job_id, None)]
