"""A slice of the detection benchmark, and the benchmark's own machinery."""

from dataclasses import replace

import pytest
import torch

from benchmarks.detection import __main__ as command
from benchmarks.detection import peers, results, tables
from benchmarks.detection.cases import judge
from benchmarks.detection.catalogue import CATALOGUE, FAMILIES
from benchmarks.detection.entries import Cause, Kind
from benchmarks.detection.results import Result, Task

pytestmark = pytest.mark.long

SEED = 7
# A subtle fault of each kind, then sound rewrites, over every dtype and condition.
SLICE = [
    ("rotary-decoder/logit-cap-dropped", "bfloat16", "float64"),
    ("bert-attention/mask-skipped-if-last-key-is-real", "float16", "no-float64"),
    ("bert-attention/mask-of-minus-ten", "bfloat16", "float64"),
    ("sdpa/empty-row-averages-all", "float16", "no-float64"),
    ("sdpa/causal-anchored-bottom-right", "bfloat16", "no-float64"),
    ("sdpa/last-stride-assumed-one", "float32", "float64"),
    ("sdpa/last-partial-block-dropped", "float16", "float64"),
    ("bert-attention/fast-path-loses-bias", "float32", "no-float64"),
    ("bert-attention/weight-gradient-one-percent-off", "float16", "no-float64"),
    ("gpt2-lm/mean-of-row-means", "bfloat16", "float64"),
    ("sdpa/dropout-redrawn-in-backward", "float32", "float64"),
    ("bert-attention/dropout-in-eval-mode", "float32", "no-float64"),
    ("sdpa/running-maximum-starts-at-zero", "float32", "no-float64"),
    ("bert-attention/squares-overflow", "float16", "own-dtype"),
    ("rotary-decoder/angles-in-bfloat16", "float16", "no-float64"),
    ("gpt2-lm/gelu-constant-mistyped", "bfloat16", "float64"),
    ("bert-attention/mask-kept-from-first-call", "float32", "float64"),
    ("bert-attention/query-and-key-swapped", "bfloat16", "no-float64"),
    ("overlapped-io/update-one-step-late", "float16", "no-float64"),
    ("sdpa/recomputed-backward", "float32", "no-float64"),
    ("bert-attention/unpadded", "float16", "float64"),
    ("bert-attention/scale-folded-into-queries", "bfloat16", "float64"),
    ("gpt2-lm/gelu-with-float32-constants", "float32", "float64"),
    ("overlapped-io/master-weights", "bfloat16", "no-float64"),
    ("rotary-decoder/halves-with-permuted-weights", "bfloat16", "no-float64"),
]


@pytest.mark.parametrize(("name", "dtype", "condition"), SLICE)
def test_the_verdict_is_right(name, dtype, condition):
    result = results.perform(Task(name, dtype, SEED, condition))
    assert result.is_right(condition), result.summary


def test_the_catalogue_covers_every_kind_cause_and_family():
    entries = [entry for family in FAMILIES.values() for entry in family.entries]
    faults = [entry for entry in entries if entry.kind]
    assert len(CATALOGUE) == len(entries)
    assert len(faults) >= 60 and len(entries) - len(faults) >= 30
    assert {entry.kind for entry in faults} == set(Kind)
    assert {CATALOGUE[name].kind for name, _, _ in SLICE} == {*Kind, None}
    assert {entry.cause for entry in faults} >= set(Cause)
    for family in FAMILIES.values():
        assert {entry.kind is None for entry in family.entries} == {True, False}


@pytest.mark.parametrize("name", ["sdpa/short-log2-constant", "rotary-decoder/larger-epsilon"])
def test_the_second_condition_really_withholds_float64(name):
    assert judge(CATALOGUE[name], "float32", SEED).cases[0].coverage.logic
    assert not judge(CATALOGUE[name], "float32", SEED, "no-float64").cases[0].coverage.logic


@pytest.mark.parametrize("rule", peers.RULES.values())
def test_each_peer_rule_passes_rounding_and_fails_a_gross_error(rule):
    oracle = torch.randn(4, 8, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    honest = peers.Tensors(oracle.half(), oracle.half(), oracle, torch.float16)
    assert rule(honest)
    assert not rule(replace(honest, candidate=honest.candidate * 1.2))


def test_peers_see_a_backward_fault_only_in_the_gradients():
    found = peers.verdicts(CATALOGUE["sdpa/backward-omits-delta"], "float32", SEED)
    assert {found[rule] for rule in peers.RULES} == {"fail"}
    assert {found[f"{rule}, outputs only"] for rule in peers.RULES} == {"pass"}


@pytest.mark.parametrize("verdict", ["inconclusive", "error"])
@pytest.mark.parametrize("name", ["sdpa/torch-fused", "sdpa/soft-cap-left-on"])
def test_no_verdict_is_neither_a_catch_nor_a_pass(name, verdict):
    result = Result(Task(name, "float32", 0, "float64"), {"float64": verdict})
    assert not result.is_right("float64")
    text = tables.render([result])
    assert f"1 `{verdict}`" in text and f"`{name}`" in text


@pytest.mark.parametrize(
    ("dtypes", "head", "row"),
    [
        (["bfloat16"], "Caught, bfloat16", "1 / 1 (100.0%)"),
        (
            ["bfloat16", "float32"],
            "Caught, float32 | Caught, bfloat16 | Caught, all",
            "0 / 1 (0.0%) | 1 / 1 (100.0%) | 1 / 2 (50.0%)",
        ),
    ],
)
def test_only_the_dtypes_that_were_run_have_columns(dtypes, head, row):
    found = [
        Result(Task("sdpa/soft-cap-left-on", dtype, 0, "float64"), {"float64": verdict})
        for dtype, verdict in zip(dtypes, ["fail", "pass"], strict=False)
    ]
    lines = tables.render(found).splitlines()
    assert f"| Rule | {head} | False alarms |" in lines
    assert f"| **parity** | {row} | - |" in lines


def test_a_stopped_run_resumes(tmp_path, capsys):
    path = tmp_path / "results.jsonl"
    arguments = ["--names", "sdpa/soft-cap-*", "--dtypes", "float32", "--conditions", "float64"]
    arguments += ["--jobs", "1", "--results", str(path), "--seeds", "0"]
    command.main(arguments)
    path.write_text(path.read_text() + '\n{"task": ["sdpa/soft')
    command.main([*arguments, "1"])
    assert "2 / 2 (100.0%)" in capsys.readouterr().out
    assert path.read_text().count('"verdicts"') == 2
