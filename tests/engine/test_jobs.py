"""Whole jobs through `parity.run`, and the report that comes of them."""

import json
import math

import pytest
import torch

import parity
from parity.engine import run_specs
from parity.report.progress import Provisional, Stage
from parity.report.schema import CaseReport, Environment
from parity.spec.loading import load_specs
from tests.engine.blocks import activations

OWN = """
import torch

CALLS = []

class Net(torch.nn.Linear):
    def forward(self, x):
        CALLS.append((getattr(self, "role", "reference"), x.dtype))
        return super().forward(x).tanh()

def model(config, inputs):
    return Net(config["width"], 4), (torch.randn(inputs.get("batch", 3), config["width"]),)

def same(module):
    module.role = "candidate"
    return module

def folded(module):
    module.weight.data *= 2
    return lambda x: same(module)(x / 2)

def nudged(module):
    module.bias.data += 0.01
    return module

def crashes(module):
    raise RuntimeError("no such kernel")

def forgets(module):
    module.eval()

def quits(module):
    raise SystemExit(0)
"""


@pytest.fixture
def own(tmp_path):
    (tmp_path / "own.py").write_text(OWN)

    def spec(*functions, **more):
        candidates = [f"{tmp_path}/own.py:{function}" for function in functions]
        base = {"model": f"{tmp_path}/own.py:model", "config": {"width": 8}, "diagnose": False}
        return {**base, "candidate": candidates, **more}

    return spec


def test_one_cases_error_leaves_the_others_to_run(own):
    report = parity.run(own("crashes", "forgets", "quits", "same", "folded", "nudged"))
    verdicts = [case.verdict for case in report.cases]
    assert verdicts == ["error", "error", "error", "pass", "pass", "fail"]
    assert report.verdict == "fail"
    assert (
        report.cases[0].summary
        == "The candidate could not run (build): RuntimeError: no such kernel."
    )
    assert "returned NoneType" in report.cases[1].summary


def test_a_misspelt_function_is_a_spec_error(own):
    with pytest.raises(parity.SpecError, match="Did you mean 'folded'"):
        parity.run(own("foldde"))


def test_the_oracle_is_computed_once_for_all_candidates(own):
    from parity.core.user_code import load_function

    calls = load_function(own()["model"], "").__globals__["CALLS"]

    def oracle_runs(*functions):
        calls.clear()
        assert parity.run(own(*functions, dtype="bfloat16")).verdict == "pass"
        return calls.count(("reference", torch.float64))

    assert oracle_runs("same", "same", "same") == oracle_runs("same") > 1


def test_results_arrive_as_they_are_ready(own):
    events = []
    specs = load_specs(own("same", "nudged", "same", diagnose=True))
    report = run_specs(specs, listener=events.append, only={0, 1}, provisional=True)
    assert isinstance(events[0], Environment)
    kinds = [type(e) for e in events if not isinstance(e, Stage)]
    assert kinds == [Environment, Provisional, CaseReport, Provisional, Provisional, CaseReport]
    assert Stage(1, "candidate", "backward") in events[events.index(report.cases[0]) :]


def test_a_seed_gives_the_same_figures_again_and_another_seed_others(own):
    def figures(seed):
        return [row.error for row in parity.run(own("folded", seed=seed)).cases[0].tensors]

    assert figures(1) == figures(1) != figures(2)


def test_a_sides_config_cannot_change_the_weights_shapes():
    with pytest.raises(parity.SpecError, match="cannot share weights"):
        parity.run({"model": "bert-attention", "candidate": {"config": {"hidden_size": 32}}})


def test_the_report_records_the_environment(own):
    environment = parity.run(own("same", probes="none")).environment
    assert environment.versions["torch"] == torch.__version__
    assert environment.threads == torch.get_num_threads()
    assert environment.switches["tf32_matmul"] is False
    assert "cpu" in environment.devices


def test_nan_and_infinity_survive_json_both_ways(compare):
    def refuse(word):
        raise AssertionError(f"{word} is not JSON")

    report = compare(torch.tanh, lambda x: x.tanh().where(x < 2, math.nan), activations())
    for text in (report.model_dump_json(), json.dumps(report.model_dump(mode="json"))):
        assert json.loads(text, parse_constant=refuse)["verdict"] == "fail"
        row = parity.Report.model_validate_json(text).cases[0].tensors[0]
        assert math.isnan(row.worst.candidate) and math.isnan(row.max_abs)
        assert row.ratio == math.inf


def test_the_terminal_report_of_a_failure(compare):
    x = torch.tensor([[0.5, -2.0], [1.0, 4.0]])
    options = {"tolerance": {"rtol": 0, "atol": 0.01}, "checks": ["forward"]}
    assert str(compare(torch.abs, torch.relu, x, **options)) == (
        "FAIL  relu differs from abs: the output is 0 at [0, 1], where it should be 2.\n"
        "      Your tolerance allows a difference of 0.01.\n"
        "      reference  abs float32 cpu      candidate  relu float32 cpu\n"
        "\n"
        "  tensor                             max abs    error    limit x limit  question\n"
        "  output                             2.0e+00  2.0e+00  1.0e-02     200  tolerance\n"
        "\n"
        "  Worst element   output[0, 1]   reference 2   candidate 0\n"
        "\n"
        "Compared 1 of 1 tensor; none skipped.\n"
        "\n"
        "Next  Compare the arithmetic in the candidate with the reference's, step by\n"
        "      step."
    )


def test_a_pass_is_a_few_lines_and_names_stay_text(own):
    text = str(parity.run({"model": "sdpa", "name": "\x1b[2J", "inputs": {"seq_len": 8}}))
    assert len(text.splitlines()) <= 5
    assert text.startswith("PASS  ?[2J: chunked matches math in 1 output and 3 gradients.")


def test_a_missing_function_is_reported_under_its_side(tmp_path):
    (tmp_path / "fast.py").write_text("def build(module): return module")
    with pytest.raises(parity.SpecError, match=r"^candidate\.python: .*build"):
        parity.run({"model": "bert-attention", "candidate": f"{tmp_path}/fast.py:biuld"})


def test_a_note_that_only_some_cases_have_names_them():
    matrix = {"inputs.padding": ["none", "left"]}
    text = str(parity.run({"model": "bert-attention", "probes": "none", "matrix": matrix}))
    assert "In bert-attention [inputs.padding=left]: Padding is left out" in text
