"""Rows that start processes: the service, the command line and the cold script."""

import os
import re
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.speed.work import BERT, FIXED, SCRIPT, SWEEP, TRAINING, faster, measured, medians
from tests.service.api.large_specs import LARGE_SPECS
from tests.service.harness import PARITY, Server


@contextmanager
def _server():
    threads = len(os.sched_getaffinity(0))
    with tempfile.TemporaryDirectory() as folder, Server(folder, OMP_NUM_THREADS=threads) as server:
        yield server


_script = partial(measured, SCRIPT)
_script_in_both_modes = partial(measured, [*SCRIPT, "--both-modes"])


def _post(server, spec):
    job = server.http.post("/v1/jobs?wait=280", json=spec).json()
    assert job["report"]["verdict"] == "pass", job["report"]["summary"]
    return job["report"]["cases"][0]


def small_job(repeats):
    with _server() as server:
        _post(server, BERT | FIXED)
        longer = BERT | {"inputs": {"batch": 4, "seq_len": 32}}
        longer_script, longer_default, script, default, _, fixed = medians(
            repeats,
            partial(_script, longer),
            partial(_post, server, longer),
            partial(_script, BERT),
            partial(_post, server, BERT),
            partial(_script, BERT),
            partial(_post, server, BERT | FIXED),
        )
    yield "BERT attention, POST to report, default checks and probes", faster(default, script)
    yield "The same on 4 x 32 tokens", faster(longer_default, longer_script)
    yield "The first with a fixed tolerance and no probes", faster(fixed, script)


def long_jobs(repeats):
    with _server() as server:
        ours, once, twice = medians(
            repeats,
            partial(_post, server, SWEEP),
            partial(_script, SWEEP),
            partial(_script_in_both_modes, SWEEP),
        )
        yield "The 144-case fairseq sweep, with a fixed tolerance", faster(ours, once)
        yield "The same, against a script that also runs under no_grad", faster(ours, twice)
        times = medians(repeats, partial(_post, server, TRAINING), partial(_script, TRAINING))
        yield "Ten GPT-2 steps, with a fixed tolerance", faster(*times)


def command_line(repeats):
    def command(*arguments, **options):
        return partial(subprocess.run, [*PARITY, *arguments], capture_output=True, **options)

    helped, refused = medians(repeats, command("--help"), command("run", "-", input=b"modle: x"))
    yield "`parity --help`; refusing a misspelt spec", f"{helped:.2f} s; {refused:.2f} s"


def busy_reads(repeats):
    with _server() as server:
        done = server.http.post("/v1/jobs?wait=280", json=BERT).json()["id"]
        for _ in range(4):
            server.http.post("/v1/jobs", json=SWEEP)
        taken = []
        for _ in range(500):
            start = time.perf_counter()
            server.http.get(f"/v1/jobs/{done}").raise_for_status()
            taken.append(time.perf_counter() - start)
        assert server.http.get("/v1/jobs?state=running").json()["jobs"], "the workers were idle"
    p99 = statistics.quantiles(taken, n=100)[-1]
    yield "Reading a job while the worker is busy", f"p99 {p99 * 1e3:.0f} ms"


def submissions(_):
    """Each on a new API process that has taken one small job, so that its peak is its own."""

    def peak(server):
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        return int(re.search(r"VmHWM:\s*(\d+)", status)[1]) * 1024

    costs = {}
    for name, (status, text) in LARGE_SPECS.items():
        with tempfile.TemporaryDirectory() as folder, Server(folder, "--no-worker") as server:
            server.submit(BERT)
            before, start = peak(server), time.perf_counter()
            answer = server.http.post("/v1/jobs", content=text)
            costs[name] = time.perf_counter() - start, peak(server) - before
            assert answer.status_code == status, (name, answer.text[:300])
    slowest, largest = (max(costs, key=lambda name: costs[name][at]) for at in (0, 1))
    yield (
        f"The slowest of {len(costs)} large specs to take or refuse: {slowest}",
        f"{costs[slowest][0]:.2f} s",
    )
    yield f"The one that takes most memory: {largest}", f"{costs[largest][1] / 1e6:.0f} MB"
