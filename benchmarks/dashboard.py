"""How long the dashboard's pages take with a long history behind them.

    python benchmarks/dashboard.py [--jobs 100000] [--cases 1000] [--specs 5000]

Two real reports, a pass and a failure, are stored again and again under many names, commits and
branches. A real server then answers each page over HTTP. Exits with 1 if a median is over 200 ms.
"""

import argparse
import hashlib
import itertools
import random
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import httpx
import psutil
import sqlalchemy as sa
from parity_service.jobs.history import standings
from parity_service.jobs.history.parents import Witness, store_parents
from parity_service.jobs.lifecycle import case_columns, outcome_columns
from parity_service.settings import Settings
from parity_service.startup import open_service
from parity_service.store.columns import now
from parity_service.store.tables import cases, documents, jobs

import parity
from parity.report.assembly import assemble
from parity.report.schema import Report

TARGET_MS = 200
SPECS, REPEATS = 40, 11
SOUND = {"model": "bert-attention"}
FAULTY = {**SOUND, "candidate": {"name": "fused", "config": {"layer_norm_eps": 1e-5}}}


def digest(text: str) -> str:
    return hashlib.sha1(text.encode()).hexdigest()


def job_row(number: int, spec: str, report: Report) -> dict[str, Any]:
    """Every spec runs on each commit, and two commits in three belong to a pull request."""
    commit, moment = number // SPECS, now() - timedelta(days=365) + timedelta(minutes=5 * number)
    request = commit // 3 if commit % 3 else None
    return {
        "id": digest(str(number))[:16],
        "state": "done",
        "name": spec,
        "model": "bert-attention",
        "reference": "eager",
        "candidate": "fused",
        "cases_total": len(report.cases),
        "cases_done": len(report.cases),
        "history_key": digest(spec)[:16],
        "repository": "kernels",
        "commit": digest(f"commit {commit}"),
        "branch": "main" if request is None else f"change-{request}",
        "pull_request": request,
        "created_at": moment,
        "started_at": moment,
        "finished_at": moment + timedelta(seconds=report.seconds),
        **outcome_columns(report),
    }


def document_row(report: Report) -> dict[str, Any]:
    return {
        "specs": [SOUND | {"name": each["name"]} for each in report.spec]
        if isinstance(report.spec, list)
        else [SOUND],
        "resolved": report.spec,
        "needs": "{}",
        "environment": report.environment.model_dump_json(),
        "head": report.model_dump_json(exclude={"cases"}),
    }


def store(connection: sa.Connection, rows: list[dict[str, Any]], reports: list[Report]) -> None:
    distinct = {id(report): report for report in reports}
    heads = {key: document_row(report) for key, report in distinct.items()}
    bodies = {key: [case_columns("", c) for c in report.cases] for key, report in distinct.items()}
    owned = [({"job_id": row["id"]}, id(r)) for row, r in zip(rows, reports, strict=True)]
    connection.execute(jobs.insert(), rows)
    connection.execute(documents.insert(), [heads[key] | owner for owner, key in owned])
    connection.execute(cases.insert(), [c | owner for owner, key in owned for c in bodies[key]])


def sweep(passing: Report, failing: Report, count: int) -> Report:
    """Four axes, with a fifth of the cases failing."""
    members = []
    for index in range(count):
        place = {"seed": index // 100, "inputs.batch": index // 20 % 5 + 1}
        place |= {"inputs.seq_len": 8 << index // 4 % 5, "config.num_heads": 1 << index % 4}
        case = (failing if place["inputs.seq_len"] == 128 else passing).cases[0]
        name = f"sweep [{', '.join(f'{key}={value}' for key, value in place.items())}]"
        members.append(case.model_copy(update={"index": index, "name": name, "parameters": place}))
    return assemble(passing.spec, members, passing.environment, 60)


def long_list(passing: Report, failing: Report, title: str, count: int, broken: int) -> Report:
    """Of `count` specs, of which the first `broken` fail."""
    assert isinstance(passing.spec, dict)
    names = [f"{title} {index}" for index in range(count)]
    members = [
        (failing if index < broken else passing)
        .cases[0]
        .model_copy(update={"index": index, "name": name})
        for index, name in enumerate(names)
    ]
    return assemble([passing.spec | {"name": n} for n in names], members, passing.environment, 60)


def seed(folder: Path, count: int, case_count: int, spec_count: int) -> dict[str, str]:
    """Fills a database, and returns the pages to time."""
    passing, failing = parity.run(SOUND), parity.run(FAULTY)
    draw = random.Random(0)
    with open_service(Settings(data_dir=folder)).database.write() as connection:
        for start in range(0, count, 2000):
            numbers = range(start, min(start + 2000, count))
            reports = [failing if draw.random() < 0.15 else passing for _ in numbers]
            rows = [
                job_row(number, f"attention {number % SPECS}", report)
                for number, report in zip(numbers, reports, strict=True)
            ]
            store(connection, rows, reports)
        large = sweep(passing, failing, case_count)
        twice = [job_row(count + again, "sweep", large) for again in range(2)]
        store(connection, twice, [large, large])
        # In the first list every spec fails and is then fixed; in the second, some go on failing.
        plans = ("mended", spec_count), ("mended", 0), ("listed", 30), ("listed", 30)
        lists = [long_list(passing, failing, title, spec_count, broken) for title, broken in plans]
        last = count // SPECS // 3 * 3
        numbers = ((last + 3 * step) * SPECS + 5 for step in range(1, 5))
        listed = [job_row(n, "list", report) for n, report in zip(numbers, lists, strict=True)]
        store(connection, listed, lists)
        commits = [digest(f"commit {number}") for number in range(last + 13)]
        parents = {new: [old] for old, new in itertools.pairwise(commits)}
        store_parents(connection, "kernels", parents, Witness.CLONE)
    start_time = time.perf_counter()
    database = open_service(Settings(data_dir=folder)).database
    print(f"Indexed as after an upgrade in {time.perf_counter() - start_time:.0f} s")
    while standings.refresh(database):
        pass
    print(f"With every spec's standing, in {time.perf_counter() - start_time:.0f} s")
    before, latest = (row["id"] for row in twice)
    return {
        "jobs": "/",
        "jobs that fail": "/?status=fail",
        "jobs, the last page": "/?before=40",
        "jobs of a branch": "/?branch=main",
        "search, a common word": "/?q=fused",
        "search, one commit": f"/?q={digest('commit 1')[:8]}",
        "history": "/history",
        "history, without passes": "/history?failing=1",
        "history of one spec": f"/history/{digest('attention 0')[:16]}",
        f"a job of {case_count:,} cases": f"/jobs/{latest}",
        "a failing case of it": f"/jobs/{latest}/cases/{min(16, case_count - 1)}",
        "two such jobs compared": f"/compare?a={before}&b={latest}",
        f"a job of {spec_count:,} specs": f"/jobs/{listed[3]['id']}",
        "one that fixes all of them": f"/jobs/{listed[1]['id']}",
        "two such lists compared": f"/compare?a={listed[2]['id']}&b={listed[3]['id']}",
        "operations": "/ops",
    }


@contextmanager
def serving(folder: Path) -> Iterator[tuple[httpx.Client, psutil.Process]]:
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = ["-m", "parity_service", "serve", "--no-worker", "--port", str(port)]
    server = subprocess.Popen([sys.executable, *command, "--data-dir", folder])
    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=60, trust_env=False) as http:
            while server.poll() is None:
                with suppress(httpx.TransportError):
                    http.get("/healthz")
                    break
                time.sleep(0.1)
            yield http, psutil.Process(server.pid)
    finally:
        server.terminate()
        server.wait()


def milliseconds(http: httpx.Client, path: str) -> float:
    start = time.perf_counter()
    http.get(path).raise_for_status()
    return 1000 * (time.perf_counter() - start)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=100_000)
    parser.add_argument("--cases", type=int, default=1000)
    parser.add_argument("--specs", type=int, default=5000)
    arguments = parser.parse_args()
    medians = []
    with tempfile.TemporaryDirectory() as folder:
        pages = seed(Path(folder), arguments.jobs, arguments.cases, arguments.specs)
        with serving(Path(folder)) as (http, server):
            print(
                f"\n{arguments.jobs:,} jobs; milliseconds over {REPEATS} requests after the first"
            )
            print(f"{'page':<28}{'first':>8}{'median':>8}{'slowest':>9}{'CPU':>6}{'kB':>7}")
            for name, path in pages.items():
                first = milliseconds(http, path)
                used = sum(server.cpu_times()[:2])
                later = [milliseconds(http, path) for _ in range(REPEATS)]
                cpu = 1000 * (sum(server.cpu_times()[:2]) - used) / REPEATS
                medians.append(statistics.median(later))
                size = len(http.get(path).content) / 1000
                timings = f"{first:8.0f}{medians[-1]:8.0f}{max(later):9.0f}{cpu:6.0f}"
                print(f"{name:<28}{timings}{size:7.0f}")
    return int(max(medians) > TARGET_MS)


if __name__ == "__main__":
    sys.exit(main())
