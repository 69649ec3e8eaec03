"""Rows that are measured in this process, once it is warm."""

import time
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import torch

import parity
from benchmarks.speed.work import BERT, GPT2, SMALL_GPT2, faster, medians
from parity.judge.auto import judge
from parity.judge.evidence import Evidence
from parity.judge.sample import Sample
from parity.sides.torch.instance import Instance
from parity.sides.tracing import traced


def _run(spec):
    report = parity.run(spec)
    assert report.verdict == "pass", report.summary
    return report


def overhead(repeats):
    inside, running = [], Instance.running

    @contextmanager
    def timed(self, stage):
        start = time.perf_counter()
        with running(self, stage):
            yield
        inside[-1] += time.perf_counter() - start

    totals = []
    _run(BERT)
    with patch.object(Instance, "running", timed):
        for _ in range(repeats):
            inside.append(0.0)
            totals += medians(1, partial(_run, GPT2 | {"probes": "none"}))
    runs = sorted(zip(totals, inside, strict=True), key=lambda run: run[0] / run[1])
    total, passes = runs[len(runs) // 2]
    figure = f"{total / passes:.2f} times ({total:.1f} s against {passes:.1f} s)"
    yield "Engine time over its model passes, pretrained GPT-2, 128 tokens, no probes", figure


def judging(repeats):
    oracle = torch.randn(2**24, dtype=torch.float64)
    reference, candidate = oracle.float(), (oracle * (1 + 1e-7)).float()
    sample = Sample(name="t", kind="output", reference=reference, candidate=candidate)
    ours = partial(judge, sample, Evidence(oracle=oracle, dtype=torch.float32))
    times = medians(repeats, ours, partial(torch.testing.assert_close, candidate, reference))
    with traced(memory=True) as trace:
        ours()
    figure = f"{faster(*times)}, with {trace.cpu_peak / 1e6:.0f} MB extra"
    yield "Judging 16M elements, against `assert_close`", figure


def reuse(repeats):
    two = SMALL_GPT2 | {"candidate": ["optimized", "optimized"]}
    first, both = medians(repeats, partial(_run, SMALL_GPT2), partial(_run, two))
    yield "A second candidate in one job, against the first", faster(both - first, first)


def growth(repeats):
    def cases(count):
        return partial(_run, BERT | {"probes": "none", "matrix": {"seed": list(range(count))}})

    def rows(count):
        return partial(_run, BERT | {"probes": "none", "inputs": {"batch": count, "seq_len": 64}})

    few, many, small, large = medians(min(repeats, 3), cases(10), cases(100), rows(50), rows(500))
    figure = f"{many / few:.1f} and {large / small:.1f} times as long"
    yield "Ten times the cases; ten times the tensor size", figure
