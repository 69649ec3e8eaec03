"""Rows that start processes: the service, the command line and the cold script."""

import itertools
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

from parity_service.settings import Settings

from benchmarks.speed.work import BERT, FIXED, GPT2, SMALL_GPT2, SWEEP, TRAINING, faster, medians
from tests.service.harness import PARITY, Server

_SEEDS = itertools.count()
_OWN_MODEL = """
import torch

def make(config, inputs):
    layer = torch.nn.TransformerEncoderLayer(128, 4, 512, dropout=0.0, batch_first=True)
    return torch.nn.TransformerEncoder(layer, 2), torch.randn(8, 64, 128)
"""
_OWN_CANDIDATE = """
def build(module):  # Commit {}.
    return module
"""


@contextmanager
def _server():
    """With the default settings, but for a cache that starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        settings = {
            "OMP_NUM_THREADS": len(os.sched_getaffinity(0)),
            "cache_size": Settings.model_fields["cache_size"].default,
            "cache_dir": Path(folder, "cache"),
            "allowed_folders": folder,
        }
        with Server(folder, **settings) as server:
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


_SCRIPT = [sys.executable, "-m", "benchmarks.speed.script"]
_script = partial(_process, _SCRIPT)
_script_in_both_modes = partial(_process, [*_SCRIPT, "--both-modes"])
_library = partial(
    _process,
    [sys.executable, "-c", "import parity, sys; assert parity.run(sys.argv[1]).verdict == 'pass'"],
)


def _post(server, spec):
    job = server.http.post("/v1/jobs?wait=280", json=spec).json()
    assert job["report"]["verdict"] == "pass", job["report"]["summary"]
    return job["report"]["cases"][0]


def _post_unseen(server, spec):
    """Under a new seed, so that nothing comes from the cache."""
    assert not _post(server, spec | {"seed": next(_SEEDS)})["reused_runs"]


def small_job(repeats):
    with _server() as server:
        _post(server, BERT | FIXED)
        script, default, _, fixed = medians(
            repeats,
            partial(_script, BERT),
            partial(_post_unseen, server, BERT),
            partial(_script, BERT),
            partial(_post_unseen, server, BERT | FIXED),
        )
    yield "BERT attention, POST to report, default checks and probes", faster(default, script)
    yield "The same with a fixed tolerance and no probes", faster(fixed, script)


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


def next_commit(repeats):
    with _server() as server:
        model, candidate = server.folder / "model.py", server.folder / "fast.py"
        model.write_text(_OWN_MODEL)

        def commit(spec, reuses):
            candidate.write_text(_OWN_CANDIDATE.format(reuses))
            spec["seed"] = spec["seed"] if reuses else next(_SEEDS)
            case = _post(server, spec | {"candidate": {"python": f"{candidate}:build"}})
            assert bool(case["reused_runs"]) == reuses

        own = {"model": {"python": f"{model}:make"}}
        for title, spec in (("a built-in model", dict(SMALL_GPT2)), ("your own model", own)):
            pause = partial(time.sleep, 1)
            first, _, later, _ = medians(
                repeats, partial(commit, spec, False), pause, partial(commit, spec, True), pause
            )
            yield f"The next commit, against the first: {title}", faster(later, first)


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
