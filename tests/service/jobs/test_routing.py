"""Which shard goes where and when, with the test standing in for the workers."""

from datetime import timedelta

import pytest
from dbos import run_dbos_database_migrations
from parity_service.jobs import lifecycle, queries, retention
from parity_service.jobs.leases import LeaseLost, take_lease
from parity_service.jobs.needs import Needs
from parity_service.jobs.planning import split
from parity_service.jobs.routing import dispatch
from parity_service.jobs.submission import Submission, submit
from parity_service.store.records import Offer
from parity_service.store.tables import shards
from parity_service.worker.membership import Membership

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
    Membership(service, name, name, offer).heartbeat()


def post(service, **change):
    return submit(service, Submission(specs=specs_from_data([TINY | change]))).id


def take(service, pool):
    dispatch(service)
    with service.database.read() as connection:
        mine = shards.select().where(shards.c.state == "queued", shards.c.pool == pool)
        [shard] = connection.execute(mine).all()
    return take_lease(service, shard.job_id, shard.workflow_id, pool)


def complete(lease, environment=None):
    cases = expand(specs_from_data(lease.specs))
    reports = [error_case(cases[i], CaseError(stage="x", message="y")) for i in lease.remaining]
    lease.save(environment=environment, reports=reports, last=True)


def test_a_sweep_takes_turns_with_a_small_job(service):
    announce(service, "cpu", CPU)
    sweep = post(service, matrix={"seed": [*range(40)]})
    small = post(service)
    order = []
    for _ in range(6):
        complete(lease := take(service, "cpu"))
        order.append(lease.job.id)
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


def test_a_job_ends_once_and_a_lost_lease_writes_nothing(service):
    ended = []
    service.finish_hooks.append(lambda _, job: ended.append((job.id, job.state)))
    announce(service, "cpu", CPU)
    finished, cancelled = post(service), post(service)
    first = take(service, "cpu")
    with service.database.read() as connection:
        workflow_id = connection.execute(shards.select().order_by(shards.c.id)).first().workflow_id
    second = take_lease(service, finished, workflow_id, "cpu")
    with pytest.raises(LeaseLost):
        complete(first)
    complete(second)
    lifecycle.cancel(service, finished)
    late = take(service, "cpu")
    lifecycle.cancel(service, cancelled)
    with pytest.raises(LeaseLost):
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
