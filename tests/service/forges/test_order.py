"""Pushes that arrive, and jobs that end, out of git's order."""

import json
import re
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import pytest
from parity_service.forges.statuses import send_statuses
from parity_service.jobs import lifecycle
from parity_service.jobs.history import standings
from parity_service.jobs.history.parents import Witness, store_parents
from parity_service.store.tables import standings as stored_standings

from tests.engine.report.made_reports import case
from tests.service.forges.gitea import running_gitea
from tests.service.forges.mocks import Receiver
from tests.service.forges.projects import BROKEN, SECRET, SUITE, Project, any_commit, commit_files
from tests.service.forges.test_gitea import Hosted
from tests.service.harness import FAILING, TINY, eventually, parity
from tests.service.worker.cluster import Cluster


def milestones(server, job):
    text = server.http.get(f"/history/{job['history_key']}").text
    return re.findall(r"(?:Last pass|First fail):.*?commit=(\w+)", text, re.DOTALL)


def test_two_jobs_that_end_at_once_each_count_for_the_other(store, mock):
    team, commits = Project(store, None, mock), [any_commit() for _ in range(4)]
    ids = [team.receive(*team.push(commits[n], before=commits[n - 1])).job_id for n in (1, 3, 2)]
    together = Barrier(1 if store.database.is_sqlite else 2)

    def end(job_id, verdict, barrier=None):
        with store.database.write() as connection:
            job = lifecycle.lock_job(connection, job_id)
            lifecycle.store_cases(connection, job_id, [case(verdict, "a", module="norm")])
            lifecycle.finish(store, connection, job)
            if barrier:
                barrier.wait(60)
        standings.refresh(store.database)

    end(ids[0], "pass")
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda job_id: end(job_id, "fail", together), ids[1:]))
    for _ in range(2):
        send_statuses(store)
    assert "(new)" in team.status(commits[2])["description"]
    assert "(known on main)" in team.status(commits[3])["description"]
    assert team.states(commits[2]) == ["pending", "failure"]
    with store.database.read() as connection:
        (standing,) = connection.execute(stored_standings.select())
    assert (standing.verdict, standing.number) == ("fail", 2)


def test_history_follows_a_branch_that_is_forced_back_and_forth(store, mock):
    team, (root, broken, mended, amended) = Project(store, None, mock), "1234"

    def push(commit, before, verdict=None):
        job_id = team.receive(*team.push(commit * 40, before=before * 40, at=any_commit())).job_id
        with store.database.write() as connection:
            if verdict:
                lifecycle.store_cases(connection, job_id, [case(verdict, "a")])
                lifecycle.finish(store, connection, lifecycle.lock_job(connection, job_id))
        standings.refresh(store.database)
        with store.database.read() as connection:
            return connection.execute(stored_standings.select()).one().verdict

    assert [push(broken, root, "fail"), push(mended, broken, "pass")] == ["fail", "pass"]
    assert [push(broken, mended), push(mended, broken)] == ["fail", "pass"]
    with store.database.write() as connection:
        store_parents(connection, team.name, {amended * 40: [broken * 40]}, Witness.CLONE)
    assert [push(amended, mended, "fail"), push(mended, amended)] == ["fail", "pass"]


@pytest.mark.long
def test_giteas_pushes_delivered_as_1_3_2_on_postgres_with_two_workers(postgres, tmp_path):
    with running_gitea() as gitea, Receiver() as held:
        cluster = Cluster(tmp_path, postgres)
        for settings in (cluster.settings, cluster.api.settings):
            settings |= {"webhook_secret": SECRET, "worker_timeout": 60, "database_timeout": 30}
            settings["secret_key"] = SECRET * 2
        with cluster:
            cluster.keep(2)
            api, options = cluster.api, {"private": True, "content_type": "json"}
            hosted = Hosted(gitea, api, tmp_path / "clone", "late", hook=held.url, **options)

            def push(files):
                commit = hosted.push(files)
                eventually(lambda: len(held.requests) > len(deliveries))
                deliveries[commit] = held.requests[-1]
                return commit

            def deliver(commit):
                request = deliveries[commit]
                headers = {k: v for k, v in request.headers.items() if "gitea" in k.lower()}
                return api.http.post(
                    "/v1/hooks/gitea", content=request.body, headers=headers
                ).json()

            def says(commit, words):
                return eventually(lambda: words in hosted.status(commit)["description"], 240)

            deliveries = {}
            sound = push(SUITE)
            never_run = commit_files(hosted.folder, {"notes": "pushed with the next"})
            broken, readme = push(BROKEN), push({"README": "words"})
            first, _ = deliver(sound), deliver(readme)
            says(readme, "(new in the last 3 commits)")
            deliver(broken)
            says(broken, "(new in the last 2 commits)")
            says(readme, "(known on main)")
            job = api.job(first["job_id"])
            assert milestones(api, job) == [sound, broken]
            assert never_run[:8] in api.http.get(f"/history/{job['history_key']}").text
            assert hosted.name in api.http.get("/history?failing=1").text


@pytest.mark.long
def test_submit_sends_the_order_of_its_clone(server, tmp_path):
    specs = [TINY | {"name": "ordered"}, FAILING | {"name": "ordered"}]
    commits = [commit_files(tmp_path, {"spec.json": json.dumps(specs[n])}) for n in (0, 0, 1)]
    for at in (2, 0):
        (tmp_path / "spec.json").write_text(json.dumps(specs[at // 2]))
        tags = "--commit", commits[at][:8], "--branch", "main", "--repository", tmp_path.name
        done = parity(
            "submit", "spec.json", "--json", "--no-wait", *tags, cwd=tmp_path, server=server.url
        )
        assert "could not be sent" not in done.stderr
        job = server.finished(json.loads(done.stdout)["id"])
    assert milestones(server, job) == [commits[0][:8], commits[2][:8]]
    unknown = parity(
        "submit", "spec.json", "--no-wait", "--commit", "v1", cwd=tmp_path, server=server.url
    )
    assert unknown.returncode == 0 and "could not be sent" in unknown.stderr
