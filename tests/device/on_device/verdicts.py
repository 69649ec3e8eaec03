"""On the simulated device, the verdicts are the CPU's."""

import subprocess
import sys
from contextlib import nullcontext
from functools import partial

import pytest
import torch
import torch.nn.functional as F

import parity
from benchmarks.detection.cases import judge
from benchmarks.detection.catalogue import CATALOGUE
from benchmarks.gpu import habits
from parity.guard.reference_guard import ReferenceGuard
from tests.engine.kernels import test_gpu_habits as played
from tests.engine.test_detection_slice import SEED, SLICE
from tests.engine.verdict import test_tf32 as tf32

SYSTEMS = {
    "bert-attention": {"config": {"hidden_size": 16, "num_attention_heads": 4}},
    "gpt2-lm": {"checks": ["forward", "backward", "decode", "training"]},
    "sdpa": {"inputs": {"batch": 2, "heads": 2, "seq_len": 40, "head_dim": 8}},
    "fairseq-mha": {},
    "overlapped-io": {"config": {"device_iterations": 2, "gradient_accumulation": 2}},
}


def extent(case):
    """A probe that trips over a misplaced tensor is left out, and the verdict would not show it."""
    return case.verdict, case.coverage.logic, {probe.name: probe.status for probe in case.probes}


@pytest.mark.parametrize("model", SYSTEMS)
def test_a_built_in_system_is_checked_as_far_as_on_the_cpu(model):
    spec = {"model": model, "effort": "quick", **SYSTEMS[model]}
    (expected,) = parity.run(spec | {"device": "cpu"}).cases
    with torch.simulated.shuffled_sums():
        (found,) = parity.run(spec).cases
    assert (found.verdict, found.candidate.device) == ("pass", "simulated:0"), found.summary
    assert extent(found) == extent(expected)


@pytest.mark.parametrize(("name", "dtype", "condition"), SLICE)
def test_the_detection_benchmarks_verdict_is_right(name, dtype, condition):
    # With shuffled sums the guard may doubt the reference, and judge again in another process.
    # That costs only time, but in 16 bits it is too frequent for this test.
    with torch.simulated.shuffled_sums() if dtype == "float32" else nullcontext():
        report = judge(CATALOGUE[name], dtype, SEED, condition, device="simulated")
    ReferenceGuard.reference_was_changed = False
    assert report.verdict == CATALOGUE[name].expected, report.summary
    assert "same device" not in report.model_dump_json()
    assert not torch.simulated.is_broken()


def test_a_diagnosis_that_changes_integers_sends_the_device_none_out_of_range():
    def shifted(logits, labels):
        return F.cross_entropy(logits * 1.01, labels)

    args = torch.randn(8, 4, device="simulated"), torch.arange(8, device="simulated") % 4
    report = parity.compare(lambda logits, labels: F.cross_entropy(logits, labels), shifted, args)
    assert report.verdict == "fail" and report.cases[0].diagnosis
    assert not torch.simulated.is_broken()


@pytest.mark.parametrize("habit", ["indices", "oracle-lacks-operator", "oracle-too-large"])
def test_a_case_of_gpu_check(habit):
    (forms,) = (forms for name, *forms in habits.cases("simulated") if name == f"habits/{habit}")
    sound, faulty = (form("simulated") for form in forms)
    assert (sound.verdict, faulty.verdict) == ("pass", "fail"), (sound.summary, faulty.summary)
    assert not torch.simulated.is_broken()


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_results_and_gradients_whose_memory_is_used_again(factor, verdict):
    reused = torch.simulated.reusing_memory(lambda x, weight: (x @ weight).tanh() * factor)
    args = torch.randn(8, 32, device="simulated"), torch.randn(32, 16, device="simulated") / 6
    # The whole search would rightly say that a later call overwrites the result.
    probes = ["fresh-inputs", "large-inputs", "repeat", "stale-result"]
    report = parity.compare(lambda x, weight: x.mm(weight).tanh(), reused, args, probes=probes)
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize(("reference", "verdict"), [(torch.tanh, "pass"), (torch.erf, "fail")])
def test_a_captured_graph(reference, verdict):
    with torch.device("simulated"):
        graphed, x = played.Graphed(), torch.randn(8, 32)
    assert parity.compare(reference, graphed, x).verdict == verdict


@pytest.fixture
def compare():
    return partial(parity.compare, diagnose=False, device="simulated")


test_a_misread_dtype = played.test_an_extension_that_reads_any_pointer_as_half
test_tf32 = tf32.test_the_contract_allows_tf32_in_a_kernel_and_still_checks_its_gradients


def test_a_candidate_that_breaks_the_device_under_a_trial_keeps_what_was_found():
    script = (
        "import parity, torch\n"
        "def short(x): return x[torch.arange(len(x), device=x.device) * (1 + (len(x) > 8))] * 2\n"
        "x = torch.randn(8, 32, device='simulated')\n"
        "(case,) = parity.compare(lambda x: x + x, short, x).cases\n"
        "print(case.verdict, bool(case.tensors), case.error.message)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.startswith("error True"), done.stdout + done.stderr[-2000:]
    assert "under the probe" in done.stdout
