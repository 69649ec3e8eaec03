import copy
import random
import threading

import pytest
import torch
from torch import nn

from tests.engine.blocks import Fused, activations, block


def test_the_callers_modules_tensors_and_settings_are_left_as_they_were(compare):
    reference = nn.Sequential(nn.Linear(16, 16), nn.BatchNorm1d(12), nn.ReLU(inplace=True))
    twin, x = copy.deepcopy(reference), activations().requires_grad_()

    def candidate(x):
        torch.set_float32_matmul_precision("high")
        random.random()
        return twin(x)

    state, before = (
        copy.deepcopy(reference.state_dict()),
        (torch.get_rng_state(), random.getstate()),
    )
    assert compare(reference, candidate, x, mode="train", dtype="bfloat16").verdict == "pass"
    for module in (reference, twin):
        assert module.training
        assert all(torch.equal(value, state[name]) for name, value in module.state_dict().items())
        assert all(parameter.grad is None for parameter in module.parameters())
    assert x.grad is None and torch.equal(x, activations())
    assert torch.equal(torch.get_rng_state(), before[0]) and random.getstate() == before[1]
    assert torch.get_float32_matmul_precision() == "highest"
    assert torch.get_default_dtype() == torch.float32


@pytest.mark.parametrize(
    "context", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")]
)
def test_the_callers_autograd_and_autocast_state_do_not_weaken_the_check(compare, context):
    reference = block()
    with context():
        case = compare(reference, Fused(reference), activations(), probes="none").cases[0]
    assert (case.verdict, case.coverage.compared, case.tensors[0].dtype) == ("pass", 12, "float32")


def test_a_module_that_cannot_be_deep_copied_is_still_compared(compare):
    candidate = block()
    candidate.lock = threading.Lock()
    assert compare(block(), candidate, activations(), probes="none").verdict == "pass"


@pytest.mark.parametrize("how", ["module", "function", "in place"])
def test_a_compiled_candidate_runs_compiled_and_stays_so(compare, how):
    torch.compiler.reset()
    calls = []

    def backend(graph, inputs):
        def run(*arguments):
            calls.append(arguments[-1].dtype)
            return [output * 1.001 for output in graph(*arguments)]

        return run

    reference = nn.Sequential(nn.Linear(16, 16), nn.Tanh())
    candidate = copy.deepcopy(reference)
    if how == "in place":
        candidate = block()
        reference = copy.deepcopy(candidate)
        candidate.compile(backend=backend)
    else:
        target = candidate if how == "module" else lambda x, inner=candidate: inner(x)
        candidate = torch.compile(target, backend=backend)
    assert compare(reference, candidate, activations()).verdict == "fail"
    calls.clear()
    candidate(activations())
    assert calls == [torch.float32]


def test_a_compiled_candidate_that_ran_uncompiled_proves_nothing(compare):
    torch.compiler.reset()
    candidate = torch.compile(block(), backend="eager")
    case = compare(block(), candidate, activations(), probes="none").cases[0]
    assert case.verdict == "pass"
    assert "Torch-Compiled Region" in case.candidate.kernels
    with torch.compiler.set_stance("force_eager"):
        report = compare(block(), candidate, activations(), probes="none")
    assert report.verdict == "inconclusive"
    assert "fell back" in report.summary
