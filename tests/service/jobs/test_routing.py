"""Which shard goes where and when, with the test standing in for the workers."""

import re
from datetime import timedelta
from importlib.metadata import version
from pathlib import Path

import pytest
from dbos import run_dbos_database_migrations
from parity_service.jobs import lifecycle, queries, retention
from parity_service.jobs.needs import Needs
from parity_service.jobs.planning import split
from parity_service.jobs.progress import get_progress
from parity_service.jobs.routing import dispatch
from parity_service.jobs.started_shard import ShardLost, start_shard
from parity_service.jobs.submission import Submission, submit
from parity_service.store.records import Offer
from parity_service.store.workflows import _table, assignments
from parity_service.worker.heartbeat import Heartbeat

from parity.report.assembly import error_case
from parity.report.schema import CaseError, Environment, Report
from parity.spec.cases import expand
from parity.spec.loading import specs_from_data
from tests.service.harness import TINY

CPU = Offer(
    devices={"cpu": ""},
    labels=[],
    versions={"torch": "2.13.0+cpu"},
    slots=1,
    threads=1,
    memory=2**32,
)
GPU = CPU.model_copy(update={"devices": {"cuda:0": "", "cpu": ""}})


@pytest.fixture
def service(store):
    run_dbos_database_migrations(store.database.secret_url)
    yield store
    store.database.queue.destroy()


def announce(service, name, offer):
    Heartbeat(service, name, name, offer).beat()


def post(service, **change):
    return submit(service, Submission(specs=specs_from_data([TINY | change]))).id


def take(service, pool):
    """Do as DBOS does when a worker of the pool starts the workflow, or starts it again."""
    dispatch(service)
    with service.database.write() as connection:
        [mine] = [each for each in assignments(connection) if each.pool == pool]
        workflows = _table(connection)
        started = {"status": "PENDING", "executor_id": pool, "recovery_attempts": mine.starts + 1}
        update = workflows.update().where(workflows.c.workflow_uuid == mine.workflow_id)
        connection.execute(update.values(started))
    return start_shard(service, mine.job_id, mine.workflow_id, pool)


def complete(shard, environment=None):
    cases = expand(specs_from_data(shard.specs))
    reports = [error_case(cases[i], CaseError(stage="x", message="y")) for i in shard.remaining]
    shard.save(environment=environment, reports=reports, last=True)


def test_a_sweep_takes_turns_with_a_small_job(service):
    announce(service, "cpu", CPU)
    sweep = post(service, matrix={"seed": [*range(40)]})
    small = post(service)
    order = []
    for _ in range(6):
        complete(shard := take(service, "cpu"))
        order.append(shard.job.id)
    assert order == [sweep, sweep, small, sweep, sweep, sweep]


def test_a_job_goes_to_the_device_it_names_and_its_report_says_where_each_case_ran(service):
    announce(service, "cpu", CPU)
    announce(service, "gpu", GPU)
    job_id = post(service, matrix={"device": ["cpu", "cuda"]})
    on_cpu, on_gpu = take(service, "cpu"), take(service, "gpu")
    assert (on_cpu.remaining, on_gpu.remaining) == ([0], [1])
    complete(on_cpu, Environment(device="cpu"))
    complete(on_gpu, Environment(device="cuda:0"))
    with service.database.read() as connection:
        report = Report.model_validate_json(queries.report_json(connection, job_id))
    assert report.environment.device == "cpu"
    assert report.cases[0].candidate.environment is None
    assert report.cases[1].candidate.environment.device == "cuda:0"


def test_a_job_ends_once_and_an_earlier_start_writes_nothing(service):
    ended = []
    service.finish_hooks.append(lambda _, job: ended.append((job.id, job.state)))
    announce(service, "cpu", CPU)
    finished, cancelled = post(service), post(service)
    first = take(service, "cpu")
    second = take(service, "cpu")
    with pytest.raises(ShardLost):
        complete(first)
    complete(second)
    lifecycle.cancel(service, finished)
    late = take(service, "cpu")
    lifecycle.cancel(service, cancelled)
    with pytest.raises(ShardLost):
        complete(late)
    assert ended == [(finished, "done"), (cancelled, "cancelled")]


def test_old_workflows_are_forgotten_unless_a_shard_needs_them(service, monkeypatch):
    announce(service, "cpu", CPU)
    _, needed = post(service), post(service)
    complete(take(service, "cpu"))
    dispatch(service)
    monkeypatch.setattr(retention, "_WORKFLOWS_KEPT", timedelta(minutes=-1))
    retention.expire(service)
    [kept] = service.database.queue.list_workflows()
    assert kept.workflow_id.startswith(needed)


@pytest.mark.parametrize("path", ["kernel.py", "{folder}/kernel.py", "{link}/kernel.py"])
def test_a_job_goes_to_a_worker_that_is_allowed_its_folder(service, tmp_path, path):
    (tmp_path / "kernel.py").touch()
    (link := tmp_path.with_suffix(".link")).symlink_to(tmp_path)
    service.settings = service.settings.model_copy(update={"allowed_folders": [tmp_path]})
    announce(service, "other", CPU.model_copy(update={"slots": 4}))
    job_id = post(service, candidate=f"{path.format(folder=tmp_path, link=link)}:optimize")
    with service.database.read() as connection:
        assert assignments(connection) == []
        blocked = get_progress(service, connection, queries.get_job(connection, job_id)).blocked
    assert "allowed folder" in blocked
    announce(service, "allowed", CPU.model_copy(update={"folders": [str(tmp_path)]}))
    assert take(service, "allowed").job.id == job_id


@pytest.mark.parametrize("package", ["dbos", "psycopg"])
def test_a_package_whose_private_parts_are_used_is_pinned_to_the_tested_version(package):
    project = (Path(__file__).parents[3] / "pyproject.toml").read_text()
    assert re.findall(rf'"{package}(?:\[\w+\])?([^"]*)"', project) == [f"=={version(package)}"]


def test_a_job_with_a_case_missing_is_an_error(service):
    announce(service, "cpu", CPU)
    job_id = post(service)
    take(service, "cpu").save(last=True)
    with service.database.read() as connection:
        job = queries.get_job(connection, job_id)
    assert (job.verdict, job.summary) == ("error", "Only 0 of 1 cases gave a result.")


@pytest.mark.parametrize(
    ("needs", "on_cpu", "on_gpu"),
    [
        (Needs(devices=["cuda"]), False, True),
        (Needs(devices=["cuda:1"]), False, False),
        (Needs(versions=["Torch==2.13.0"]), True, True),
        (Needs(versions=["torch>=2.14"]), False, False),
        (Needs(versions=["triton"]), False, False),
        (Needs(hosts=["llm.test:80"]), False, False),
        (Needs(uploads=True), False, False),
        (Needs(memory=2**33), False, True),
        (Needs(memory=2**33, devices=["cpu"]), False, False),
    ],
)
def test_what_an_offer_meets(needs, on_cpu, on_gpu):
    assert (not needs.unmet(CPU), not needs.unmet(GPU)) == (on_cpu, on_gpu)


def test_shards_cover_each_case_once_and_keep_a_references_candidates_together():
    spec = TINY | {"candidate": ["fused", "sdpa", "eager"], "matrix": {"seed": [*range(200)]}}
    parts = split(expand(specs_from_data([spec])))
    assert len(parts) == 17
    assert sorted(case.index for part in parts for case in part) == [*range(600)]
    assert sum(len({case.group for case in part}) for part in parts) == 200
