"""A large model is streamed, shared and cut down, and its faults are still found."""

import copy

import pytest
import torch
from torch import nn

import parity
from parity.comparison import memory_plan
from parity.comparison.memory_plan import Demand, plan_memory
from parity.report import progress
from parity.sides.example import Example
from parity.sides.runner import Placement
from tests.engine.large.candidates import llama
from tests.engine.verdict.models import native_code

pytestmark = pytest.mark.long

HALF = {"dtype": "bfloat16", "diagnose": False}
GB = 10**9


def case_of(spec):
    return parity.run(spec).cases[0]


def test_sound_kernels_pass_and_are_probed_on_one_block():
    case = case_of(llama("kernels", probes=["padding", "lengths"], **HALF))
    assert case.verdict == "pass", case.summary
    assert any("one block of each kind: model.layers.0. The other 5" in n for n in case.notes)


@pytest.mark.parametrize("effort", ["normal", "quick"])
def test_a_wrong_kernel_in_one_layer_is_named(effort):
    case = case_of(llama("one_wrong_kernel", dtype="bfloat16", effort=effort))
    assert case.diagnosis.module == "model.layers.3.post_attention_layernorm", case.summary


@pytest.mark.parametrize(
    ("fault", "module"),
    [("wrong_when_long", "model.layers.4.mlp"), ("head_wrong_when_long", "lm_head")],
)
def test_a_part_with_other_code_is_probed_too(fault, module):
    case = case_of(llama(fault, probes=["lengths"]))
    assert (case.verdict, case.diagnosis.module) == ("fail", module), case.summary


@pytest.mark.parametrize("scope", ["auto", "model"])
def test_one_wrong_row_of_a_gradient_shows(scope):
    case = case_of(llama("one_wrong_gradient_row", scope=scope, probes="none", diagnose=False))
    assert case.failures and "up_proj" in case.failures[0].place


def test_a_build_that_writes_to_a_weight_leaves_the_reference_alone():
    assert case_of(llama("scales_a_weight_in_place", diagnose=False)).verdict == "fail"


def test_a_wrong_fold_of_untrained_norms_is_found_by_building_again():
    case = case_of(
        llama("folds_the_norms", checks="forward", probes=["moved-weights"], diagnose=False)
    )
    assert case.verdict == "fail", case.summary


class Table(nn.Module):
    def __init__(self, **options):
        super().__init__()
        self.rows = nn.Embedding(2048, 64, **options)

    def forward(self, ids):
        return self.rows(ids).tanh()


def test_the_callers_matrices_are_shared_and_stay_as_they_were(compare):
    seen, ids = set(), torch.randint(2048, (2, 9))
    for options, shared in (({}, True), ({"max_norm": 1.0}, False)):
        seen.clear()  # A freed address may be used again.
        reference = Table(**options)
        candidate, before = copy.deepcopy(reference), reference.rows.weight.detach().clone()
        candidate.register_forward_hook(lambda module, *_: seen.add(module.rows.weight.data_ptr()))
        compare(reference, candidate, ids, probes="none")
        assert (candidate.rows.weight.data_ptr() in seen) == shared
        for side in (reference, candidate):
            assert torch.equal(side.rows.weight, before) and side.rows.weight.grad is None


def test_a_hidden_write_to_a_shared_matrix_is_reported(compare):
    def write(module, args):
        with native_code():
            module.rows.weight.detach().numpy()[0] += 1

    reference = Table()
    candidate = copy.deepcopy(reference)
    candidate.register_forward_pre_hook(write)
    report = compare(reference, candidate, torch.randint(1, 2048, (2, 9)), probes="none")
    assert report.verdict == "inconclusive" and "wrote to rows.weight" in report.summary


def test_progress_names_the_block_the_probe_and_a_first_verdict(monkeypatch):
    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    lines = []
    assert parity.run(llama(probes=["padding"]), progress=lines.append).verdict == "pass"
    assert any("model.layers.2 (3 of 6)" in line for line in lines)
    first = next(at for at, line in enumerate(lines) if line.startswith("As given, sdpa matches"))
    assert any("probe padding" in line for line in lines[first:])


def test_an_interrupt_says_what_had_been_found(monkeypatch):
    def interrupt(line):
        if "probe" in line:
            raise KeyboardInterrupt

    monkeypatch.setattr(progress, "_LINE_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt) as raised:
        parity.run(llama(scope="model"), progress=interrupt)
    assert "Until then, sdpa matches eager" in raised.value.__notes__[0]


def eight_billion(**changes):
    sizes = {"weights": 8 * GB, "largest": GB // 2, "per_row": 2_600_000, "rows": 16}
    return Demand(
        **sizes | {"itemsize": 2, "condensed": True, "training": False, "copies": 1} | changes
    )


@pytest.fixture
def machine(monkeypatch):
    def set_up(host, gpu=0):
        room = {"cpu": host * GB, "cuda": gpu * GB}
        monkeypatch.setattr(memory_plan.memory, "available", lambda device: room[device.type])
        monkeypatch.setattr(memory_plan.memory, "host_limit", lambda: host * GB)
        monkeypatch.setattr(
            memory_plan.shutil, "disk_usage", lambda _: type("Disk", (), {"free": 50 * GB})
        )

    return set_up


@pytest.mark.parametrize(
    ("gpu", "rows", "expected"),
    [
        (80, 16, Placement()),
        (12, 16, Placement(weights_on_host=True)),
        (40, 2000, Placement(oracle_on_host=True)),
    ],
)
def test_the_plan_fits_the_gpu(machine, gpu, rows, expected):
    machine(host=128, gpu=gpu)
    assert plan_memory(eight_billion(rows=rows), torch.device("cuda:0")) == expected


@pytest.mark.parametrize(("length", "on_host"), [(512, False), (4096, True)])
def test_attention_scores_that_do_not_fit_in_float64_send_the_oracle_to_the_host(
    machine, length, on_host
):
    machine(host=128, gpu=40)
    heads = torch.empty(4, 32, length, 128, device="meta")
    example = Example(kwargs=dict.fromkeys("qkv", heads), queries_and_keys=("q", "k"))
    demand = memory_plan.demand_of(
        torch.nn.Identity(), example, torch.bfloat16, ["forward"], automatic=True, copies=0
    )
    assert plan_memory(demand, torch.device("cuda:0")) == Placement(oracle_on_host=on_host)
    assert plan_memory(demand, torch.device("cpu")) == Placement()


@pytest.mark.parametrize(
    ("changes", "advice"),
    [
        ({"rows": 4096}, "at most 576 tokens"),
        ({"condensed": False}, "tolerance: auto"),
        ({"training": True}, "Leave out the training check"),
        ({"weights": 70 * GB}, "PARITY_CACHE_DIR"),
    ],
)
def test_what_cannot_fit_is_refused_with_what_would(machine, changes, advice):
    machine(host=16)
    assert plan_memory(eight_billion(), torch.device("cpu")) == Placement()
    with pytest.raises(parity.SpecError, match=advice):
        plan_memory(eight_billion(**changes), torch.device("cpu"))


def test_modules_are_judged_under_the_probes_of_a_model_that_was_cut_down():
    case = case_of(llama("kernels", dtype="bfloat16", probes=["lengths"], effort="quick"))
    assert case.verdict == "pass", case.summary
    assert not [what for what in case.coverage.not_checked if "modules" in what]
