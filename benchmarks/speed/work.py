"""The specs that are timed, and how two ways of doing a thing are timed against each other."""

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

from parity.spec.loading import load_specs

_UPSTREAM = Path(__file__).parents[2] / "examples" / "upstream"
# Loose enough for any sound pair: these runs are about time.
FIXED = {"tolerance": {"rtol": 1e-3, "atol": 1e-3}, "probes": "none"}


def upstream(name):
    return load_specs(_UPSTREAM / f"{name}.yaml")[0].to_data()


BERT = {key: v for key, v in upstream("popxl-bert").items() if key not in ("tolerance", "probes")}
SWEEP = upstream("fairseq-sweep") | FIXED
TRAINING = upstream("gpt2-training") | {"tolerance": {"rtol": 1e-2, "atol": 1e-2}}
SMALL_GPT2 = {"model": "gpt2-lm", "config": {"n_embd": 128}, "inputs": {"seq_len": 64}}
GPT2 = {
    "model": "gpt2-lm",
    "pretrained": "openai-community/gpt2",
    "inputs": {"batch": 1, "seq_len": 128},
}


def medians(repeats, *functions):
    """The median seconds of each function, run in turn."""
    samples = [[] for _ in functions]
    for _ in range(repeats):
        for function, taken in zip(functions, samples, strict=True):
            start = time.perf_counter()
            function()
            taken.append(time.perf_counter() - start)
    return [statistics.median(taken) for taken in samples]


SCRIPT = [sys.executable, "-m", "benchmarks.speed.script"]


class Cost(NamedTuple):
    cpu_seconds: float
    #: Peak resident bytes, mapped files included.
    memory: int
    output: str


def measured(command, spec):
    """Run `command` on a file that holds `spec`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "spec.json")
        path.write_text(json.dumps(spec))
        with subprocess.Popen([*command, path], stdout=subprocess.PIPE, text=True) as process:
            output = process.stdout.read()
            _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed on {spec}"
    return Cost(usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024, output.strip())


def rows_of(group, repeats):
    return list(group(repeats))


def faster(ours, theirs):
    return f"{theirs / ours:.2f} times as fast ({ours:.3g} s against {theirs:.3g} s)"
