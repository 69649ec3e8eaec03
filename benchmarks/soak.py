"""Many jobs through a cluster whose processes are killed, and whose database fails, at random.

    python -m benchmarks.soak [--jobs 2000] [--clients 20] [--workers 3]

It starts its own Postgres (from PATH), two APIs and the workers. One API and one worker are never
killed, so that their memory can be followed. A trigger in the database, not the service's own
account, counts how often each job was ended. Exits with 1 unless everything holds.
"""

import argparse
import json
import random
import shutil
import statistics
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from pathlib import Path

import psutil
import psycopg
from parity_service.client import Client

from tests.service.harness import FAILING, TINY, Process, Server
from tests.service.postgres import Postgres

COUNT_ENDS = """
CREATE TABLE soak_ends (job_id text);
CREATE FUNCTION note_end() RETURNS trigger LANGUAGE plpgsql
    AS 'BEGIN INSERT INTO soak_ends VALUES (NEW.id); RETURN NEW; END';
CREATE TRIGGER note_end AFTER UPDATE OF finished_at ON jobs
    FOR EACH ROW EXECUTE FUNCTION note_end();
"""
# Growth after the first quarter, by when pools and caches are full, that still counts as flat.
FLAT = 1.10
# A job that has not ended by then is counted as lost.
PATIENCE_SECONDS = 900
# From under the time limit on a query to over the one on a heartbeat.
FROZEN_SECONDS = 2, 15
KILLED = ("SIGKILL", "died on each of 3 starts")


def planned(number):
    """A spec with its right verdict and its number of cases: mostly small, with some sweeps."""
    if number % 50 == 49:
        return {**TINY, "checks": ["forward"], "matrix": {"seed": [*range(10)]}}, "pass", 10
    if number % 10 == 9:
        return {**FAILING, "seed": number, "diagnose": False}, "fail", 1
    return {**TINY, "seed": number}, "pass", 1


def outcome(client, number):
    spec, verdict, count = planned(number)
    deadline = time.monotonic() + PATIENCE_SECONDS
    job = client.submit(spec, {}, f"soak-{number}")
    while job["state"] != "done":
        if time.monotonic() > deadline:
            return "lost"
        job = client.job(job["id"], wait=30)
    cases = job["report"]["cases"]
    if [case["index"] for case in cases] != [*range(count)]:
        return "incomplete"
    odd = [case for case in cases if case["verdict"] != verdict or not case["tensors"]]
    if not odd:
        return "right verdict"
    stated = all(case["error"] and any(w in case["summary"] for w in KILLED) for case in odd)
    return "stated kill" if stated else "wrong verdict"


def forks(worker):
    """A job's process, and the spare that waits for the next job."""
    return [
        fork
        for parent in psutil.Process(worker.process.pid).children()
        for fork in parent.children()
    ]


def break_at_random(api, workers, postgres, mean_seconds, seed, stop):
    chance, faults = random.Random(seed), Counter()
    while not stop.wait(chance.expovariate(1 / mean_seconds)):
        kind = chance.choice(
            ["worker", "worker", "api", "job", "frozen database", "cut connections"]
        )
        if kind == "frozen database":
            with postgres.frozen():
                stop.wait(chance.uniform(*FROZEN_SECONDS))
            faults[kind] += 1
        elif kind == "cut connections":
            postgres.cut_connections()
            faults[kind] += 1
        elif kind == "job":
            with suppress(psutil.Error, ValueError):
                min(forks(chance.choice(workers)), key=psutil.Process.create_time).kill()
                faults[kind] += 1
        else:
            victim = api if kind == "api" else chance.choice(workers[1:])
            victim.kill()
            faults[kind] += 1
            victim.launch()
        # One that starts while the database is away gives up, and its supervisor starts it again.
        for process in (api, *workers[1:]):
            if process.process.poll() is not None:
                process.launch()
    return faults


def follow_memory(processes, done, stop):
    samples = []
    while not stop.wait(1):
        resident = {name: each.memory_info().rss / 2**20 for name, each in processes.items()}
        samples.append((len(done), resident))
    return samples


def memory_figures(samples, jobs):
    """For each process, its median MiB over the second quarter of the jobs and over the last."""

    def median(name, quarter):
        found = [rss[name] for done, rss in samples if min(done * 4 // jobs, 3) == quarter]
        return round(statistics.median(found or [samples[-1][1][name]]), 1)

    return {name: [median(name, 1), median(name, 3)] for name in samples[0][1]}


def soak(options, folder, postgres, stack):
    url = postgres.new_database()
    settings = {"database_url": url, "worker_timeout": options.worker_timeout}
    apis = [stack.enter_context(Server(folder, "--no-worker", **settings)) for _ in range(2)]
    workers = [
        stack.enter_context(Process(folder, "worker", **settings)) for _ in range(options.workers)
    ]
    with psycopg.connect(url) as database:
        database.execute(COUNT_ENDS)
    spared = psutil.Process(workers[0].process.pid)
    watched = {"api": psutil.Process(apis[0].process.pid), "worker": spared}
    watched["warm parent"] = spared.children()[0]
    done, stop = [], threading.Event()

    def be_client(index):
        client = Client(apis[index % 2].url, None, PATIENCE_SECONDS, lambda _: None)
        for number in range(index, options.jobs, options.clients):
            done.append(outcome(client, number))

    started = time.monotonic()
    with ThreadPoolExecutor(options.clients + 2) as threads:
        faults = threads.submit(
            break_at_random, apis[1], workers, postgres, options.kill_every, options.seed, stop
        )
        memory = threads.submit(follow_memory, watched, done, stop)
        try:
            list(threads.map(be_client, range(options.clients)))
        finally:
            stop.set()
    seconds = time.monotonic() - started
    with psycopg.connect(url) as database:
        ends = database.execute(
            "SELECT count(job_id) FROM jobs LEFT JOIN soak_ends ON job_id = id GROUP BY id"
        ).fetchall()
    return {
        "jobs submitted": options.jobs,
        "jobs stored": len(ends),
        "never ended": ends.count((0,)),
        "ended twice": sum(count > 1 for (count,) in ends),
        "outcomes": Counter(done),
        "faults": faults.result(),
        "shards started again": sum(
            w.log.count(f"(start {n})") for w in workers for n in (2, 3, 4)
        ),
        "seconds": round(seconds),
        "MiB in the second quarter and the last": memory_figures(memory.result(), options.jobs),
    }


def holds(figures):
    memory = figures["MiB in the second quarter and the last"].values()
    return (
        figures["jobs stored"] == figures["jobs submitted"]
        and figures["never ended"] == figures["ended twice"] == 0
        and set(figures["outcomes"]) <= {"right verdict", "stated kill"}
        and all(late <= early * FLAT for early, late in memory)
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--jobs", type=int, default=2000)
    parser.add_argument("--clients", type=int, default=20)
    parser.add_argument("--workers", type=int, default=3)
    parser.add_argument("--kill-every", type=float, default=20, help="seconds, on average")
    parser.add_argument("--worker-timeout", type=float, default=10)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.workers < 2:
        parser.error("--workers must be at least 2: one is spared")
    if (program := shutil.which("postgres")) is None:
        parser.error("postgres is not on PATH; .ci/run shows how to install it")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        figures = soak(options, folder, stack.enter_context(Postgres(program)), stack)
    print(json.dumps(figures | {"holds": holds(figures)}, indent=2))
    return int(not holds(figures))


if __name__ == "__main__":
    sys.exit(main())
