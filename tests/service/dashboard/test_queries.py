"""The dashboard's own queries, on each database."""

import math

from parity_service.dashboard import queries
from parity_service.jobs import history
from parity_service.jobs.queries import count_jobs, find_job, list_jobs

from tests.service.dashboard import reports


def test_search_counts_and_history(store):
    def run(name, ratio):
        return reports.store(store, reports.report(reports.case(ratio=ratio)), name)

    ids = [run("Kernel 50%", ratio) for ratio in (0.1, 0.2, math.nan, 3, 0.1)]
    other = run("kernel 500", 2)
    with store.database.read() as connection:
        where = queries.narrow_to_numbers(connection, queries.matching(connection, "kERNEL 0%"))
        assert count_jobs(connection, where) == {"pass": 3, "fail": 2}
        streak = history.latest_streak(connection, where)
        found = [job.id for job in (streak.last_pass, streak.first_fail, streak.ended_by)]
        assert found == [ids[1], ids[2], ids[4]]
        latest = [job for _, job in queries.standings(connection, [], None, failing=False)]
        assert [job.id for job in latest] == [other, ids[-1]]
        failing = queries.standings(connection, [], None, failing=True)
        assert [job.id for _, job in failing] == [other]
        assert not list_jobs(connection, queries.matching(connection, "fp16"), 1)
        strip = history.in_order(connection, history.on_branch(latest[1].history_key, None), 3)
        assert [each.verdict for each in strip] == ["fail", "fail", "pass"]
        assert find_job(connection, f"#{latest[0].number}").id == other
        listed = list_jobs(connection, where, 10)
    labels = {key: each.label for key, each in queries.novelties(store.database, listed).items()}
    assert labels == {ids[2]: "new", ids[3]: "known"}
