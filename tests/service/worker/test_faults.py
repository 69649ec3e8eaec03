"""Whatever breaks, an accepted job ends exactly once, with a whole report or a stated error."""

import os
import resource
import signal
import sqlite3
import sys
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.service.harness import TINY, eventually, misbehaving
from tests.service.worker.cluster import GATED, WORKER_TIMEOUT, Cluster, is_running

pytestmark = pytest.mark.long


@pytest.fixture(scope="module", params=["sqlite", "postgres"])
def running(request, tmp_path_factory):
    postgres = request.getfixturevalue("postgres") if request.param == "postgres" else None
    with Cluster(tmp_path_factory.mktemp(request.param), postgres) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    running.gate.close()
    yield running
    running.gate.open()


def on_postgres_only(cluster):
    """Starting a worker costs seconds, so what no database affects is tried on one."""
    if not cluster.postgres:
        pytest.skip("tried on Postgres")


def test_a_job_waits_for_the_first_worker_and_says_so(cluster):
    if cluster.workers:
        pytest.skip("needs a cluster that has had no worker")
    job_id = cluster.api.submit(TINY)
    assert "No worker is live" in cluster.api.job(job_id)["progress"]["blocked"]
    cluster.keep(2)
    cluster.assert_passed_once(job_id)
    time.sleep(WORKER_TIMEOUT if cluster.postgres else 0)
    assert not any("listener" in worker.log for worker in cluster.workers)


def test_a_sweep_is_spread_over_the_workers_and_merged(cluster):
    cluster.keep(2)
    job_id = cluster.api.submit({**GATED, "checks": ["forward"], "matrix": {"seed": [*range(12)]}})
    owners = {cluster.owner(cluster.gate.next_arrival()[0]) for _ in range(2)}
    cluster.gate.open()
    assert len(owners) == 2
    assert cluster.assert_passed_once(job_id)["summary"].startswith("All 12 cases pass")


def test_killing_the_api_loses_no_job(cluster):
    cluster.keep(2)
    job_ids = [cluster.api.submit(GATED) for _ in range(3)]
    cluster.api.kill()
    cluster.gate.open()
    eventually(lambda: all(cluster.events(job_id)["Ended"] for job_id in job_ids))
    cluster.api.start()
    for job_id in job_ids:
        cluster.assert_passed_once(job_id)


def test_killing_a_job_gives_an_error_and_takes_its_children(cluster):
    cluster.keep(2)
    job_id = cluster.api.submit(GATED)
    pid, child = cluster.gate.next_arrival()
    os.kill(pid, signal.SIGKILL)
    error = cluster.api.finished(job_id)["report"]["cases"][0]["error"]
    assert (error["side"], error["stage"]) == ("candidate", "build")
    assert "SIGKILL" in error["message"]
    eventually(lambda: not is_running(child))


def test_a_cancel_that_races_a_finish_has_one_winner(cluster):
    cluster.keep(2)
    started = time.monotonic()
    cluster.api.run(TINY)
    seconds = time.monotonic() - started

    def race(step):
        job_id = cluster.api.submit(TINY)
        cluster.api.job(job_id, wait=seconds * step / 4)
        return cluster.api.http.post(f"/v1/jobs/{job_id}/cancel").json()

    with ThreadPoolExecutor(2) as threads:
        answers = list(threads.map(race, [*range(9), 500]))
    cluster.api.run(TINY)
    assert {answer["state"] for answer in answers} == {"done", "cancelled"}
    for answer in answers:
        assert cluster.api.job(answer["id"]) == answer
        assert (answer["report"] is not None) == (answer["state"] == "done")


def test_a_paused_worker_that_returns_has_its_result_dropped(cluster):
    cluster.keep(2)
    job_id = cluster.api.submit(GATED)
    first, _ = cluster.gate.next_arrival()
    paused = cluster.owner(first)
    pause_outside_a_write(cluster, paused)
    try:
        assert cluster.owner(cluster.gate.next_arrival()[0]) is not paused
        cluster.gate.open()
        eventually(lambda: not is_running(first))  # Its result now waits in the paused worker.
        before = cluster.assert_passed_once(job_id)
    finally:
        paused.process.send_signal(signal.SIGCONT)
    eventually(lambda: cluster.events(job_id)["Dropped:"])
    assert cluster.assert_passed_once(job_id) == before
    cluster.keep(2)


def pause_outside_a_write(cluster, worker):
    """SQLite has one write lock, and a process frozen with it stops all others until it returns."""
    while True:
        worker.process.send_signal(signal.SIGSTOP)
        if cluster.postgres:
            return
        os.waitpid(worker.process.pid, os.WUNTRACED)
        probe = sqlite3.connect(cluster.folder / "data/parity.db", timeout=1)
        try:
            probe.execute("BEGIN IMMEDIATE")
            return
        except sqlite3.OperationalError:
            worker.process.send_signal(signal.SIGCONT)
            time.sleep(0.1)
        finally:
            probe.close()


def test_a_database_restart_in_mid_job_does_not_run_it_again(cluster):
    if not cluster.postgres:
        pytest.skip("SQLite has no server")
    cluster.keep(2)
    job_id = cluster.api.submit(GATED)
    pid, _ = cluster.gate.next_arrival()
    cluster.postgres.crash()
    try:
        refused = cluster.api.http.post("/v1/jobs", json=TINY)
        assert (refused.status_code, refused.json()["code"]) == (503, "database-unavailable")
        assert cluster.api.http.get("/healthz").status_code == 200
        assert cluster.api.http.get("/readyz").status_code == 503
        time.sleep(WORKER_TIMEOUT + 1)  # So that each worker then looks dead to the other.
        cluster.gate.open()
        eventually(lambda: not is_running(pid))
    finally:
        cluster.postgres.start()
    cluster.assert_passed_once(job_id)
    assert cluster.events(job_id)["Started"] == 1
    cluster.assert_passed_once(cluster.api.submit(TINY))


def test_a_frozen_database_stops_neither_the_limits_nor_the_answers(cluster):
    if not cluster.postgres:
        pytest.skip("SQLite has no server")
    cluster.keep(2)
    job_id = cluster.api.submit(misbehaving("eats_memory_past_the_gate"))
    pid, _ = cluster.gate.next_arrival()
    with cluster.postgres.frozen(), ThreadPoolExecutor(3) as threads:
        answers = threads.map(cluster.api.http.get, ["/readyz", "/v1/jobs", "/metrics"])
        time.sleep(1)  # For the worker to be waiting on a query.
        cluster.gate.open()
        eventually(lambda: not is_running(pid), 60)
        assert [answer.status_code for answer in answers] == [503] * 3
    eventually(cluster.api.is_ready)
    assert "PARITY_JOB_MEMORY" in cluster.api.finished(job_id)["summary"]
    assert cluster.events(job_id)["Started"] == 1


def test_cut_connections_cost_no_job(cluster):
    if not cluster.postgres:
        pytest.skip("SQLite has no server")
    cluster.keep(2)
    job_ids = [cluster.api.submit(GATED) for _ in range(3)]
    cluster.gate.next_arrival()
    cluster.postgres.cut_connections()
    cluster.gate.open()
    cluster.postgres.cut_connections()
    for job_id in job_ids:
        cluster.assert_passed_once(job_id)


@pytest.mark.skipif(sys.platform != "linux", reason="limits another process's file size")
def test_a_full_disk_refuses_new_jobs_and_keeps_the_accepted(cluster):
    cluster.keep(2)
    job_id = cluster.api.submit(GATED)
    pid, _ = cluster.gate.next_arrival()

    def limit_files(size):
        for each in (cluster.api, *cluster.workers):
            resource.prlimit(each.process.pid, resource.RLIMIT_FSIZE, (size, -1))

    cluster.postgres.forbid_writes() if cluster.postgres else limit_files(1)
    try:
        refused = cluster.api.http.post("/v1/jobs", json={**TINY, "name": "refused"})
        assert (refused.status_code, refused.headers["Retry-After"]) == (503, "2")
        eventually(lambda: not cluster.api.is_ready())
        cluster.gate.open()
        eventually(lambda: not is_running(pid))
        time.sleep(1)
    finally:
        if cluster.postgres:
            cluster.postgres.crash()
            cluster.postgres.start()
        else:
            limit_files(-1)
    cluster.assert_passed_once(job_id)
    cluster.assert_passed_once(cluster.api.submit(TINY))
    assert cluster.api.http.get("/v1/jobs?search=refused").json()["jobs"] == []


def test_a_killed_workers_job_moves_and_its_processes_die(cluster):
    cluster.keep(2)
    job_id = cluster.api.submit(GATED)
    processes = cluster.gate.next_arrival()
    cluster.owner(processes[0]).kill()
    eventually(lambda: not any(map(is_running, processes)))
    cluster.gate.next_arrival()
    cluster.gate.open()
    cluster.assert_passed_once(job_id)
    assert cluster.events(job_id)["Started"] == 2


def test_a_job_that_keeps_killing_its_worker_stalls_and_ends_after_three_starts(cluster):
    on_postgres_only(cluster)
    cluster.keep(3)
    # The last worker is of another kind, so the job also has to leave a pool that has died out.
    job_id = cluster.api.submit(GATED)
    for _ in range(3):
        cluster.owner(cluster.gate.next_arrival()[0]).kill()
    eventually(lambda: cluster.api.job(job_id)["progress"]["stalled"])
    for page in ("/", "/ops", f"/jobs/{job_id}", f"/jobs/{job_id}/progress"):
        text = cluster.api.http.get(page).text
        assert "badge stalled" in text and "badge running" not in text
    metrics = cluster.api.http.get("/metrics").text
    assert '{status="stalled"} 1.0' in metrics and '{status="running"} 0.0' in metrics
    cluster.add_worker("--label", "spare")
    job = cluster.api.finished(job_id)
    assert job["verdict"] == "error"
    assert "died on each of 3 starts" in job["summary"]
    assert len(cluster.gate.arrivals()) == 3
    cluster.assert_passed_once(cluster.api.submit(TINY, label="spare"))


def test_sigterm_lets_the_running_job_finish_and_takes_no_other(cluster):
    cluster.keep(1)
    for extra in cluster.workers[1:]:
        extra.stop()
    job_id = cluster.api.submit(GATED)
    worker = cluster.owner(cluster.gate.next_arrival()[0])
    worker.process.terminate()
    eventually(lambda: "Draining" in worker.log)
    later = cluster.api.submit(TINY)
    cluster.gate.open()
    assert worker.process.wait(120) == 0
    cluster.assert_passed_once(job_id)
    assert cluster.api.job(later)["state"] == "queued"
    assert cluster.api.http.get("/v1/workers").json() == []
