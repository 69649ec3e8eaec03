"""TF32, emulated: products read torch's switches, and drop bits where no mode sees it."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from parity.sides.torch.arithmetic.tf32 import as_tf32
from tests.engine.blocks import NoFloat64
from tests.engine.search.planted import with_backward
from tests.engine.verdict.models import native_code


def ten_bits(tensor, switch):
    if switch.fp32_precision != "tf32" or tensor.dtype != torch.float32:
        return tensor
    with native_code():
        dropped = (tensor.view(torch.int32) & -(2**13)).view(torch.float32) - tensor.detach()
    return tensor + dropped


class Mixer(nn.Module):
    def __init__(self, by, approximate="none", with_tf32=1.0):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(32, 32, generator=torch.manual_seed(0)) / 6)
        self.by, self.approximate, self.with_tf32 = by, approximate, with_tf32

    def forward(self, x):
        switch = torch.backends.cudnn.conv if self.by == "conv" else torch.backends.cuda.matmul
        x, weight = ten_bits(x, switch), ten_bits(self.weight, switch)
        y = F.conv1d(x, weight[..., None]) if self.by == "conv" else weight @ x
        y = y * self.with_tf32 if switch.fp32_precision == "tf32" and y.itemsize == 4 else y
        return F.gelu(y, approximate=self.approximate)


X = torch.randn(2, 32, 24, generator=torch.manual_seed(1))


@pytest.mark.parametrize("reference", ["conv", "matmul"])
@pytest.mark.parametrize(("approximate", "verdict"), [("none", "pass"), ("tanh", "fail")])
def test_the_default_tf32_is_no_fault_and_hides_none(compare, reference, approximate, verdict):
    candidate = NoFloat64(Mixer("conv", approximate))
    case = compare(Mixer(reference), candidate, X, effort="quick").cases[0]
    assert case.verdict == verdict, case.summary
    assert "TF32 is on, and changes the results of the" in " ".join(case.notes)
    assert torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize(
    ("factor", "words"), [(1.05, "times as far as"), (torch.nan, "not finite")]
)
def test_a_fault_on_the_tf32_path_alone_fails(compare, factor, words):
    report = compare(Mixer("conv"), Mixer("conv", with_tf32=factor), X, probes="none")
    assert report.verdict == "fail"
    assert words in report.summary


def test_a_convolution_that_tf32_does_not_touch_gets_no_note(compare):
    conv = nn.Conv1d(32, 4, 3)
    assert "TF32" not in " ".join(compare(conv, conv, X, probes="none").cases[0].notes)


def test_a_kernel_that_always_uses_tf32_fails_and_is_told_so():
    class Always:
        fp32_precision = "tf32"

    def kernel(a, b):
        return ten_bits(a, Always) @ ten_bits(b, Always)

    report = parity.compare(torch.matmul, kernel, (X[0], X[1].T), probes="none")
    assert report.verdict == "fail"
    assert "TF32" in report.summary
    assert "contract: {tf32: true}" in " ".join(report.cases[0].notes)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_the_contract_allows_tf32_in_a_kernel_and_still_checks_its_gradients(
    compare, factor, verdict
):
    def product(a, b):
        assert a.dtype == torch.float32
        return as_tf32(a, nearest=False) @ as_tf32(b, nearest=False)

    kernel = with_backward(product, lambda up, a, b: (product(up, b.T) * factor, product(a.T, up)))
    report = compare(torch.mm, kernel, (X[0], X[1].T), contract={"tf32": True})
    assert report.verdict == verdict, report.summary


def test_a_candidate_that_turns_tf32_on_is_told_so(tmp_path):
    (tmp_path / "own.py").write_text(
        "import torch\n"
        "from tests.engine.verdict.test_tf32 import Mixer, X\n"
        "def model(config, inputs):\n"
        "    return Mixer('matmul'), (X,)\n"
        "def faster(module):\n"
        "    torch.backends.cuda.matmul.fp32_precision = 'tf32'\n"
        "    return module\n"
    )
    spec = {"model": f"{tmp_path}/own.py:model", "candidate": f"{tmp_path}/own.py:faster"}
    (case,) = parity.run(spec | {"diagnose": False}).cases
    assert case.verdict == "fail"
    assert "TF32 explains the gap" in " ".join(case.notes)
