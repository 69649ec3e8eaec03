import json
import os
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.guard import clean_process
from parity.sides.ranks import spawned
from parity.sides.ranks.pairing import shard_links
from parity.sides.ranks.rank import Share
from parity.sides.torch.weights.links import pull

from . import parallel

pytestmark = pytest.mark.long

OPTIMIZERS = Path(__file__).with_name("optimizers.py")


@pytest.fixture(scope="module")
def compared(tmp_path_factory):
    """What `compare` gave on each rank of a user's own group."""
    folder = tmp_path_factory.mktemp("ranks")
    ranks = [
        subprocess.Popen(
            [sys.executable, "-m", "tests.engine.sides.parallel", str(rank), folder],
            cwd=Path(__file__).parents[3],
            env=os.environ | {"GLOO_SOCKET_IFNAME": "lo"} if sys.platform == "linux" else None,
        )
        for rank in (0, 1)
    ]
    try:
        assert [rank.wait(500) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (json.loads((folder / f"{rank}.json").read_text()) for rank in (0, 1))
    assert all(first[name]["summary"] == case["summary"] for name, case in second.items())
    return first


@pytest.mark.parametrize("how", ["float32", "bfloat16", "finished"])
@pytest.mark.parametrize("name", parallel.SOUND)
def test_a_sound_side_passes_with_every_gradient_gathered(compared, name, how):
    case = compared[f"{name}, {how}"]
    assert (case["verdict"], case["coverage"]["unchecked"]) == ("pass", {}), case["summary"]
    assert sum(row["kind"] == "param_grad" for row in case["tensors"]) == 8
    assert case["coverage"]["logic"] == (how != "finished")
    assert case.get("unchanged", True)


@pytest.mark.parametrize(
    ("fault", "module", "ranks"),
    [
        ("a sum for a mean", "", "ranks 0, 1"),
        ("one gradient not reduced", "mlp.up", "rank "),
        ("no forward sum", "mlp.down", "rank "),
        ("no backward sum", "mlp", "rank "),
        ("bias on every rank", "mlp.down", "ranks 0, 1"),
        ("halved gradient", "mlp.up", "rank 1"),
        ("one replica differs", "mlp.down", "rank 1"),
    ],
)
def test_a_fault_is_placed_in_its_module_and_rank(compared, fault, module, ranks):
    for name in compared.keys() & {f"{fault}, float32", f"{fault}, finished"}:
        case = compared[name]
        assert (case["verdict"], case["diagnosis"]["module"]) == ("fail", module), case["summary"]
        assert f" on {ranks}" in case["summary"]


def test_one_rank_may_compare_plain_modules_alone(compared):
    assert compared["alone"] == "pass"


def run(function, **more):
    side = {"python": f"{parallel.__file__}:{function}", "ranks": 2} | more.pop("side", {})
    spec = {"model": f"{parallel.__file__}:model", "candidate": side, "probes": "none"}
    clean_process.stop()  # That one is meant to be kept.
    before = psutil.Process().children()
    (case,) = parity.run(spec | more).cases
    clean_process.stop()
    assert psutil.Process().children() == before
    return case


@pytest.mark.parametrize(
    ("optimizer", "verdict"), [("clipped_over_ranks", "pass"), ("clipped_on_one_shard", "fail")]
)
def test_the_clipping_norm_must_be_of_every_shard(optimizer, verdict):
    training = {"training": {"steps": 2, "python": f"{OPTIMIZERS}:clipped"}}
    case = run("fsdp", checks=[training], side={"optimizer": f"{OPTIMIZERS}:{optimizer}"})
    assert case.verdict == verdict, case.summary
    assert {"update", "state"} <= {row.kind for row in case.tensors}
    assert all(len(row.ranks) == 1 for row in case.failures)


def test_a_dead_rank_is_an_error():
    case = run("dying")
    assert (case.verdict, case.error.message) == ("error", "rank 1 died with status 7")


def test_a_hang_is_an_error(monkeypatch):
    monkeypatch.setattr(spawned, "IDLE_SECONDS", 3)
    case = run("hanging")
    assert case.verdict == "error"
    assert "ranks 0, 1 hung" in case.error.message


def test_compare_starts_ranks_and_one_that_raises_leaves_none_waiting():
    before = psutil.Process().children()
    report = parity.compare(parallel.Model(), parallel.raising, parallel.X, ranks=2)
    assert "on rank 1: ZeroDivisionError" in report.summary
    assert psutil.Process().children() == before


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"candidate": {"name": "sdpa", "ranks": 2}}, "Write python"),
        ({"reference": {"python": "a.py:f", "ranks": 2}}, "Move it to the candidate"),
        ({"candidate": {"python": "a.py:f", "ranks": 0}}, "greater than or equal to 1"),
        ({"candidate": {"python": "a.py:f", "ranks": 2}, "checks": "speed"}, "one process"),
    ],
)
def test_ranks_that_cannot_apply_are_refused(spec, message):
    with pytest.raises(parity.SpecError, match=message):
        parity.run({"model": "gpt2-lm"} | spec)


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.permutations(range(12)), st.integers(2, 12), st.integers(0, 1), st.booleans())
def test_any_choice_of_rows_or_columns_is_traced_to_its_source(order, count, axis, transposed):
    source = torch.randn(12, 12, generator=torch.Generator().manual_seed(0))
    chosen = torch.tensor(order[:count])
    part = source.index_select(axis, chosen)
    targets = {"part": part.T if transposed else part}
    found = pull(shard_links({"weight": source}, targets), source.shape, targets, add=True)
    assert torch.equal(found, torch.zeros_like(source).index_copy(axis, chosen, part))


@settings(max_examples=40, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(2, 4))
def test_the_groups_shares_of_an_upstream_gradient_average_to_it(shape, groups):
    upstream = torch.rand(shape, dtype=torch.float64) + 1
    shares = torch.stack([Share(group, groups).of(upstream) for group in range(groups)])
    torch.testing.assert_close(shares.mean(0), upstream)
    assert (shares.ne(0).sum(0) == 1).all()
