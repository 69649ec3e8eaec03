"""What one job leaves for the next, and the processes that share a sweep."""

import os
import time

import pytest
from parity_service.isolation.parallel import split_across_processes

from parity.spec.cases import expand
from parity.spec.loading import specs_from_data
from tests.service.harness import TINY, Server, eventually
from tests.service.worker.cluster import is_running

PROBED = {**TINY, "probes": ["large-inputs", "padding"], "diagnose": False}
MODEL = """
import pathlib
import torch
from helpers import CAP

STORED_CAP = float(pathlib.Path(__file__).with_name("cap.txt").read_text())

class Model(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x.clamp(max=min(CAP, STORED_CAP, {cap})))

def make(config, inputs):
    return Model(8, 8), torch.randn(16, 8)
"""
CANDIDATE = """
import torch

# {comment}
def build(module):
    return lambda x: torch.nn.functional.linear(x, module.weight, module.bias)
"""


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return tmp_path_factory.mktemp("reuse")


@pytest.fixture(scope="module")
def caching(home):
    settings = {"cache_size": "64MiB", "cache_dir": home / "cache", "allowed_folders": home}
    with Server(home, threads=2, **settings) as server:
        yield server


def entries(home):
    return {path for path in (home / "cache" / "references").glob("*") if path.name[0] != "."}


def first_case(server, spec):
    return server.run(spec)["report"]["cases"][0]


def stored(server, home, spec):
    """The case, once its runs are on disk, and the file that holds them."""
    before = entries(home)
    case = first_case(server, spec)
    (path,) = eventually(lambda: entries(home) - before)
    return case, path


def commit(home, name, cap=1000, helper=1000, data=1000, comment=""):
    """A checkout whose reference caps its input. Only `large-inputs` reaches a cap of 8."""
    folder = home / f"commit-{name}"
    folder.mkdir()
    (folder / "model.py").write_text(MODEL.format(cap=cap))
    (folder / "helpers.py").write_text(f"CAP = {helper}\n")
    (folder / "cap.txt").write_text(str(data))
    (folder / "fast.py").write_text(CANDIDATE.format(comment=comment))
    return {
        "model": {"python": f"{folder}/model.py:make"},
        "candidate": {"python": f"{folder}/fast.py:build"},
        "probes": ["large-inputs"],
        "diagnose": False,
    }


def test_another_candidate_reuses_the_runs_and_gets_the_same_report(caching, home):
    first, _ = stored(caching, home, PROBED)
    again = first_case(caching, PROBED)
    assert first["reused_runs"] == 0 < again["reused_runs"]
    assert {**again, "reused_runs": 0, "seconds": 0} == {**first, "seconds": 0}
    assert first_case(caching, {**PROBED, "candidate": "sdpa"})["reused_runs"] > 0


@pytest.mark.parametrize(
    "change",
    [
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"inputs": {"batch": 2, "seq_len": 5}},
        {"reference": "sdpa"},
        {"reference": {"name": "eager", "config": {"layer_norm_eps": 1e-30}}},
    ],
)
def test_a_reference_with_other_settings_runs_afresh(caching, change):
    first_case(caching, PROBED)
    assert first_case(caching, {**PROBED, **change})["reused_runs"] == 0


def test_the_next_commit_reuses_the_oracle_only_if_its_reference_is_unchanged(caching, home):
    assert stored(caching, home, commit(home, "first"))[0]["verdict"] == "pass"
    later = first_case(caching, commit(home, "later", comment="tuned"))
    assert later["verdict"] == "pass" and later["reused_runs"] > 0
    for where in ("cap", "helper", "data"):
        changed = first_case(caching, commit(home, where, **{where: 8}))
        assert (changed["verdict"], changed["reused_runs"]) == ("fail", 0), where


def test_a_damaged_entry_is_a_miss(caching, home):
    spec = {**PROBED, "seed": 2}
    _, path = stored(caching, home, spec)
    path.write_bytes(path.read_bytes()[:-64] + bytes(range(64)))
    case = first_case(caching, spec)
    assert (case["verdict"], case["reused_runs"]) == ("pass", 0)


def test_the_store_drops_what_was_used_longest_ago(tmp_path):
    import torch

    from parity.cache.store import Store

    store = Store(tmp_path, 35_000)
    for age, key in enumerate("abc"):
        store.write(key, {"values": torch.zeros(2500)})
        store.flush()
        os.utime(tmp_path / key, (0, time.time() - 100 + age))
    assert store.read("a")
    store.write("d", {"values": torch.zeros(2500)})
    assert [key for key in "abcd" if store.read(key)] == ["a", "c", "d"]


def sweep(count, **changes):
    return {**TINY, "device": "cpu", "matrix": {"seed": list(range(count))}, **changes}


def processes(spec, devices=("cpu",), threads=2, memory=None):
    return split_across_processes(expand(specs_from_data([spec])), devices, threads, memory)


def test_parallel_processes_keep_the_candidates_of_one_reference_together():
    planned = processes(sweep(8, candidate=["fused", "sdpa"]))
    assert planned == [[0, 1, 4, 5, 8, 9, 12, 13], [2, 3, 6, 7, 10, 11, 14, 15]]


@pytest.mark.parametrize(
    ("spec", "machine"),
    [
        (sweep(7), {}),
        (sweep(8), {"threads": 1}),
        (sweep(8), {"memory": 2**30}),
        (sweep(8, device="auto"), {"devices": ("cuda:0", "cpu")}),
        (sweep(8, checks=["speed"]), {}),
        (sweep(8, candidate="compile"), {}),
        (sweep(8, candidate="own.py:build"), {}),
        (sweep(8, inputs={"batch": 64, "seq_len": 512}), {}),
    ],
)
def test_cases_that_are_few_large_timed_or_foreign_get_one_process(spec, machine):
    assert len(processes(spec, **machine)) == 1


def test_a_sweep_in_parallel_reports_each_case_once(caching):
    spec = sweep(4, diagnose=False)
    spec["matrix"]["reference.config.layer_norm_eps"] = [1e-12, 0.1]
    report = caching.run(spec)["report"]
    assert report["environment"]["threads"] == 1
    assert [case["verdict"] for case in report["cases"]] == ["pass", "fail"] * 4


def test_cancelling_a_sweep_ends_each_of_its_processes(caching):
    import psutil

    def busy():
        children = psutil.Process(caching.process.pid).children(recursive=True)
        return [child.pid for child in children if child.cwd().endswith("/work")]

    job_id = caching.submit(sweep(8, probes="auto", inputs={"batch": 8, "seq_len": 128}))
    pids = eventually(lambda: len(found := busy()) == 2 and found)
    caching.http.post(f"/v1/jobs/{job_id}/cancel").raise_for_status()
    assert caching.finished(job_id)["state"] == "cancelled"
    eventually(lambda: not any(map(is_running, pids)), 10)
