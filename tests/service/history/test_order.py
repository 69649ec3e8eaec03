"""Git's order, and that nothing depends on the order of arrival."""

import itertools
import random

import pytest
from parity_service.jobs.history import standings
from parity_service.jobs.history.baseline import compare_with_baseline
from parity_service.jobs.history.graph import LOG_COMMAND, Graph, parents_in
from parity_service.jobs.history.parents import Witness, read_graph, store_parents
from parity_service.jobs.history.results import origins
from parity_service.jobs.queries import get_job
from parity_service.jobs.retention import prune
from parity_service.store.tables import standings as stored_standings

from parity.spec.cases import expand
from parity.spec.loading import specs_from_data
from tests.service.dashboard import reports
from tests.service.forges.projects import commit_files, git


@pytest.mark.parametrize("seed", range(20))
def test_the_graph_agrees_with_following_every_parent(seed):
    draw, names = random.Random(seed), [f"c{n}" for n in range(25)]
    parents = {c: draw.sample(names[:n], min(n, draw.randint(1, 2))) for n, c in enumerate(names)}
    past = {}
    for commit in names:
        past[commit] = set().union(*({parent} | past[parent] for parent in parents[commit]))
    graph = Graph(dict(draw.sample(sorted(parents.items()), len(names))))
    chosen = [*draw.sample(names, 8), "unknown"]
    for commit, bits in zip(chosen, graph.ancestors_among(chosen), strict=True):
        found = {other for at, other in enumerate(chosen) if bits >> at & 1}
        assert found == past.get(commit, set()) & set(chosen)
        for older in found:
            assert set(graph.between(older, commit)) == past[commit] - past[older] - {older}


def test_a_circle_of_parents_orders_no_commit_before_itself():
    assert Graph({"a": ["b"], "b": ["a"], "c": ["c"]}).ancestors_among("abc") in (
        [2, 0, 0],
        [0, 1, 0],
    )


def test_a_short_hash_that_fits_two_commits_is_neither():
    graph = Graph({"abcd1" + "0" * 35: ["abcd2" + "0" * 35]})
    found = graph.whole_names(["abcd", "ABCD1", "v1.0", "ffff", "ffff12"])
    assert list(found.values()) == ["abcd", "abcd1" + "0" * 35, "v1.0", "ffff12", "ffff12"]


def test_a_shallow_clone_names_its_parent_and_a_message_names_none(tmp_path):
    first = commit_files(tmp_path / "whole", {})
    git(tmp_path / "whole", "commit", "--allow-empty", "-m", f"x\n\nparent {'1' * 40}")
    git(tmp_path, "clone", "--depth=1", (tmp_path / "whole").as_uri(), "shallow")
    assert list(parents_in(git(tmp_path / "shallow", *LOG_COMMAND, "HEAD")).values()) == [[first]]


def test_the_clone_overrules_a_client_and_never_the_reverse(store):
    with store.database.write() as connection:
        for parent, witness in (("x", Witness.CLIENT), ("y", Witness.CLONE), ("z", Witness.CLIENT)):
            store_parents(connection, "Acme/K", {"c": [parent]}, witness)
            found = read_graph(connection, "acme/k").ancestors_among("xyzc")[-1]
    assert found == 0b010


def test_each_case_is_traced_to_its_own_spec_and_candidate():
    variants = [{"name": "chunked", "query_block": size} for size in (4, 8)]
    specs = specs_from_data(
        [
            {"model": "sdpa", "candidate": variants, "matrix": {"seed": [1, 2]}},
            {
                "model": "sdpa",
                "name": "b",
                "matrix": {"seed": [1, 2], "candidate": [variants, "chunked"]},
            },
            {"model": "sdpa", "name": "c"},
        ]
    )
    found = origins([spec.to_data() for spec in specs])
    for origin, case in zip(found, expand(specs), strict=True):
        assert origin.spec.get("name") == case.spec.name
        block = case.candidate.spec.options.get("query_block")
        assert [n for n in (4, 8) if str(n) in str(origin.candidate)] == [block] * bool(block)


def test_every_order_of_arrival_gives_the_same_history(store):
    commits, ratios = ["c1", "c2", "c3", "c4"], [(9, 0.1), (0.1, 0.1), (0.1, 9), (9, 9)]
    reports.descend(store, *commits)
    for order in itertools.permutations(range(4)):
        name, ids = f"order {order}", {}
        for at in order:
            finished = reports.report(*map(reports.case, "xy", ratios[at]))
            ids[at] = reports.store(store, finished, name, commit=commits[at])
        key = name.encode().hex()
        with store.database.read() as connection:
            found = standings.standing_on(
                connection, key, standings.read_branch(connection, key, None)
            )
            compared = [
                compare_with_baseline(connection, get_job(connection, ids[n])) for n in range(4)
            ]
        blamed = {
            (f.last.result.case, f.last_pass.commit.name, f.first.commit.name)
            for f in found.failures
        }
        assert (found.verdict, blamed) == ("fail", {(0, "c3", "c4"), (1, "c2", "c3")})
        assert [each and (each.new, each.known, each.fixed) for each in compared] == [
            None,
            (set(), set(), {0}),
            ({1}, set(), set()),
            ({0}, {1}, set()),
        ]


def test_a_spec_whose_jobs_are_pruned_has_no_standing(store):
    reports.store(store, reports.report(reports.case(ratio=9)))
    assert prune(store, days=0)[0] == 1 and standings.refresh(store.database)
    with store.database.read() as connection:
        assert connection.execute(stored_standings.select()).all() == []
