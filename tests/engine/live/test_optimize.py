import os
import subprocess
import sys

import pytest
import torch
from torch import nn

import parity


class Gate(nn.Module):
    def forward(self, x):
        return nn.functional.silu(x)


def model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 8), Gate(), nn.Linear(8, 8)).eval()


X = torch.randn(4, 8, generator=torch.Generator().manual_seed(1))


@pytest.mark.parametrize(("factor", "verdict"), [(1.0, "pass"), (1.001, "fail")])
def test_a_patched_class_is_compared_with_unpatched_code(factor, verdict):
    original, applied = Gate.forward, []

    def apply_kernels(module):
        if not applied:  # As libraries do, it patches once.
            Gate.forward = lambda self, x: x * (factor * x).sigmoid()
            applied.append(True)

    report = parity.compare(model(), optimize=apply_kernels, args=(X,), effort="quick")
    assert report.verdict == verdict, report
    assert Gate.forward is original
    if verdict == "fail":
        assert report.diagnosis.module == "1"


def test_the_callers_model_is_not_changed():
    def swap(module):
        module[1] = nn.ReLU()
        return module

    mine = model()
    assert parity.compare(mine, optimize=swap, args=X, diagnose=False).verdict == "fail"
    assert isinstance(mine[1], Gate)


def test_a_function_that_changes_nothing_proves_nothing():
    report = parity.compare(model(), optimize=lambda module: None, args=X, probes="none")
    assert report.verdict == "inconclusive"


def test_a_function_that_raises_is_the_candidates_error():
    (case,) = parity.compare(model(), optimize=lambda module: 1 / 0, args=X).cases
    assert (case.verdict, case.error.side, case.error.stage) == ("error", "candidate", "build")


@pytest.mark.parametrize("given", [{}, {"candidate": nn.Identity(), "optimize": id}])
def test_there_is_one_candidate(given):
    with pytest.raises(parity.SpecError, match="either a candidate"):
        parity.compare(model(), args=X, **given)


LIGER = """
import torch, parity, transformers
from liger_kernel.transformers import apply_liger_kernel_to_llama
from transformers.models.llama import modeling_llama
config = transformers.LlamaConfig(vocab_size=32, hidden_size=32, intermediate_size=32,
    num_hidden_layers=1, num_attention_heads=2)
torch.manual_seed(0)
model, rope = transformers.LlamaForCausalLM(config).eval(), modeling_llama.apply_rotary_pos_emb
def liger(model):
    apply_liger_kernel_to_llama(model=model, fused_linear_cross_entropy=False, rms_norm=False,
        swiglu=False)
report = parity.compare(model, optimize=liger, args=torch.randint(32, (1, 5)), probes="none")
assert report.verdict == "pass" and report.cases[0].coverage.margin > 0, str(report)
assert "same operators" not in str(report) and modeling_llama.apply_rotary_pos_emb is rope
"""


@pytest.mark.long
@pytest.mark.skipif(sys.platform != "linux", reason="Triton is built for Linux only")
def test_ligers_patch_holds_only_for_the_candidate():
    environment = {**os.environ, "TRITON_INTERPRET": "1"}
    ran = subprocess.run([sys.executable, "-c", LIGER], env=environment, capture_output=True)
    assert ran.returncode == 0, ran.stderr.decode()
