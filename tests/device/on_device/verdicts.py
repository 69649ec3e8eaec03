"""On the simulated device, the verdicts are the CPU's."""

import pytest
import torch

import parity
from benchmarks.detection.cases import judge
from benchmarks.detection.catalogue import CATALOGUE
from tests.engine.test_detection_slice import SEED, SLICE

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
    (expected,), (found,) = (parity.run(spec | {"device": d}).cases for d in ("cpu", "auto"))
    assert (found.verdict, found.candidate.device) == ("pass", "simulated:0"), found.summary
    assert extent(found) == extent(expected)


@pytest.mark.parametrize(("name", "dtype", "condition"), SLICE)
def test_the_detection_benchmarks_verdict_is_right(name, dtype, condition):
    report = judge(CATALOGUE[name], dtype, SEED, condition, device="simulated")
    assert report.verdict == CATALOGUE[name].expected, report.summary
    assert "same device" not in report.model_dump_json()
    assert not torch.simulated.is_broken()
