import pytest
from parity_service.forges.changes import start
from parity_service.forges.source import Source
from parity_service.jobs import lifecycle
from parity_service.jobs.history.baseline import compare_with_baseline

from tests.engine.report.made_reports import case, report
from tests.service.forges.projects import Project, any_commit


@pytest.fixture
def run(service, mock):
    """Stores a finished job with these cases, each `name: "verdict module"`."""
    team, heads = Project(service, None, mock), {}

    def finished(branch, cases, fork=False):
        where = {"branch": branch, "ref": "", "base_branch": "main", "fork": fork, "site": ""}
        source = Source(repository=team.name, commit=any_commit(), **where)
        source = source.model_copy(update={"replaces": heads.get((branch, fork))})
        heads[branch, fork] = source.commit
        ended = {name: text.partition(" ") for name, text in cases.items()}
        made = report(*(case(v, name, module=module) for name, (v, _, module) in ended.items()))
        with service.database.write() as connection:
            job = start(service, connection, team.repository, source, None)
            lifecycle.store_cases(connection, job.id, made.cases)
            job = lifecycle.finish(service, connection, job)
            return job, compare_with_baseline(connection, job)

    return finished


def test_a_failure_is_known_only_in_the_same_case_at_the_same_module(run):
    base, none = run("main", {"a": "fail x", "b": "fail x", "c": "pass", "d": "error", "e": "fail"})
    cases = {"a": "fail x", "b": "fail y", "c": "fail x", "d": "fail", "e": "pass", "f": "fail x"}
    _, standing = run("faster", cases)
    assert none is None
    assert standing.baseline.id == base.id
    assert (standing.known, standing.new, standing.fixed) == ({0}, {1, 2, 3, 5}, {4})
    assert standing.label == "new"


def test_only_a_real_run_of_the_base_branch_is_a_baseline(run, service):
    base, _ = run("main", {"a": "pass"})
    run("main", {})
    run("other", {"a": "fail"})
    run("main", {"a": "fail"}, fork=True)
    job, standing = run("faster", {"a": "fail"})
    assert (standing.baseline.id, standing.label) == (base.id, "new")
    run("main", {"a": "fail"})
    with service.database.read() as connection:
        assert compare_with_baseline(connection, job) == standing
    assert run("faster", {"a": "fail"})[1].label == "known"
    assert run("faster", {"a": "pass"})[1].label == "fixed"
