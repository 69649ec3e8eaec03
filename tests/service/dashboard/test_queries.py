"""The dashboard's own queries, on each database."""

import math

import sqlalchemy as sa
from parity_service.dashboard import queries
from parity_service.jobs.history import standings
from parity_service.jobs.queries import JobFilter, count_jobs, find_job, list_jobs

from tests.service.dashboard import reports


def test_search_counts_and_history(store):
    def run(name, ratio):
        return reports.store(store, reports.report(reports.case(ratio=ratio)), name)

    ids = [run("Kernel 50%", ratio) for ratio in (0.1, 0.2, math.nan, 3, 0.1)]
    other = run("kernel 500", 2)
    with store.database.read() as connection:
        where = queries.narrow_to_numbers(connection, queries.matching("kERNEL 0%"))
        assert count_jobs(connection, where) == {"pass": 3, "fail": 2}
        latest = queries.list_specs(connection, None, None, 9, failing=False)
        assert [(spec.name, spec.verdict) for spec in latest] == [
            ("kernel 500", "fail"),
            ("Kernel 50%", "pass"),
        ]
        assert queries.list_specs(connection, None, None, 9, failing=True) == latest[:1]
        assert queries.list_specs(connection, "0%", None, 9, failing=False) == latest[1:]
        assert queries.list_specs(connection, None, latest[0].place, 9, failing=False) == latest[1:]
        key = latest[1].history_key
        branch = standings.read_branch(connection, key, None)
        (failure,) = standings.standing_on(connection, key, branch).failures
        numbers = failure.last_pass.result.number, failure.first.result.number, failure.ended_by
        assert [find_job(connection, f"#{n}").id for n in numbers] == [ids[1], ids[2], ids[4]]
        assert not list_jobs(connection, queries.matching("fp16"), 1)
        assert find_job(connection, f"#{latest[0].number}").id == other
        listed = list_jobs(connection, where, 10)
    labels = {key: each.label for key, each in queries.novelties(store.database, listed).items()}
    assert labels == {ids[2]: "new", ids[3]: "known"}


def test_search_finds_any_cases_module_and_folds_any_case(store):
    members = [reports.case(name, 9, name) for name in ("encoder.norm", "Décodeur.MLP")]
    job = reports.store(store, reports.report(*members), "Größe ΣΟΦΟΣ")
    reports.store(store, reports.report(reports.case()))
    with store.database.read() as connection:
        for text in ("DÉCODEUR.mlp", "GRÖSSE", "σοφος", "de\u0301codeur"):
            for where in (queries.matching(text), JobFilter(search=text).conditions()):
                assert [each.id for each in list_jobs(connection, where)] == [job], text


def test_specs_that_once_failed_cost_the_list_of_failing_ones_nothing(store):
    def statements_of_a_page():
        found = []

        def note(*_):
            found.append(None)

        with store.database.read() as connection:
            sa.event.listen(connection, "before_cursor_execute", note)
            assert queries.list_specs(connection, None, None, 26, failing=True) == []
        return len(found)

    specs = [{"model": "sdpa", "name": f"mended {n}"} for n in range(60)]
    for ratio in (9, 0.1):
        finished = reports.report(*(reports.case(spec["name"], ratio) for spec in specs))
        reports.store(store, finished.model_copy(update={"spec": specs}))
    assert statements_of_a_page() == 1
