"""Rows that start processes: the service, the command line and the cold script."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from benchmarks.speed.work import BERT, FIXED, GPT2, SWEEP, TRAINING, faster, medians
from tests.service.harness import PARITY, Server


@contextmanager
def _server():
    threads = str(len(os.sched_getaffinity(0)))
    with tempfile.TemporaryDirectory() as folder, Server(folder, OMP_NUM_THREADS=threads) as server:
        yield server


def _process(command, spec):
    """Run `command` on a file that holds `spec`, and return its peak resident bytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.json")
        path.write_text(json.dumps(spec))
        process = subprocess.Popen([*command, path], stdout=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed on {spec}"
    return usage.ru_maxrss * 1024


_script = partial(_process, [sys.executable, "-m", "benchmarks.speed.script"])
_library = partial(
    _process,
    [sys.executable, "-c", "import parity, sys; assert parity.run(sys.argv[1]).verdict == 'pass'"],
)


def _post(server, spec):
    job = server.http.post("/v1/jobs?wait=280", json=spec).json()
    assert job["report"]["verdict"] == "pass", job["report"]["summary"]


def small_job(repeats):
    with _server() as server:
        _post(server, BERT)
        script, default, fixed = medians(
            repeats,
            partial(_script, BERT),
            partial(_post, server, BERT),
            partial(_post, server, BERT | FIXED),
        )
    yield "BERT attention, POST to report, default checks and probes", faster(default, script)
    yield "The same with a fixed tolerance and no probes", faster(fixed, script)


def long_jobs(repeats):
    with _server() as server:
        for title, spec in (("The 144-case fairseq sweep", SWEEP), ("Ten GPT-2 steps", TRAINING)):
            times = medians(min(repeats, 3), partial(_post, server, spec), partial(_script, spec))
            yield f"{title}, with a fixed tolerance", faster(*times)


def peak_memory(repeats):
    ours, script = _library(GPT2), _script(GPT2)
    figure = (
        f"{ours / script:.2f} times the script's ({ours / 1e9:.1f} against {script / 1e9:.1f} GB)"
    )
    yield "Peak memory, pretrained GPT-2, default checks and probes", figure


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
