"""On Postgres, transactions overlap: row locks must do what SQLite's one writer does."""

from concurrent.futures import ThreadPoolExecutor

from parity_service.forges import approval
from parity_service.forges.statuses import send_statuses
from parity_service.jobs.queries import list_jobs
from parity_service.notify import outbox
from parity_service.settings import Settings
from parity_service.startup import open_service

from tests.service.forges.projects import Project, any_commit
from tests.service.harness import SECRET_KEY


def test_deliveries_and_senders_at_once(postgres, mock, tmp_path):
    url = postgres.new_database()
    service = open_service(Settings(data_dir=tmp_path, database_url=url, secret_key=[SECRET_KEY]))
    team, commits = Project(service, None, mock), [any_commit() for _ in range(6)]
    deliveries = [team.request(commit, "update", second=n) for n, commit in enumerate(commits)]
    with ThreadPoolExecutor(6) as pool:
        list(pool.map(lambda delivery: team.receive(*delivery), deliveries * 2))
        list(pool.map(lambda _: send_statuses(service), range(4)))
    with service.database.read() as connection:
        jobs = list_jobs(connection, [])
        newest = outbox.list_messages(connection)[0]
    assert [job.commit for job in jobs if job.state == "queued"] == commits[-1:]
    for job in jobs:
        assert team.states(job.commit) == ["pending", "error"][: 1 + job.state.final]
    assert outbox.redeliver(service, newest.id).state == "waiting"
    team.receive(*team.request(forked := any_commit(), fork=True, number=8))
    assert approval.approve(service, team.name, forked).commit == forked
    service.database.engine.dispose()
