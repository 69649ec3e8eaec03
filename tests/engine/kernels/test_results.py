"""Kernels that write their results to arguments, and kernels with no backward."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.search.planted import randn, with_backward

X = randn(7, 128).bfloat16()


def silu_and_mul(x):
    gate, up = x.chunk(2, -1)
    return F.silu(gate) * up


def writing_kernel(rows=slice(None)):
    def kernel(out, x):
        gate, up = x.data.float().chunk(2, -1)
        out.data[rows] = (gate * gate.sigmoid() * up)[rows].to(out.dtype)

    return kernel


@torch.library.custom_op("parity_tests::silu_and_mul", mutates_args=["out"])
def operator(out: torch.Tensor, x: torch.Tensor) -> None:
    writing_kernel()(out, x)


def test_where_both_return_nothing_what_they_write_is_compared(compare):
    def reference(out, x):
        out.copy_(silu_and_mul(x))

    args = torch.zeros(7, 64).bfloat16(), X
    case = parity.assert_parity(reference, writing_kernel(), args).cases[0]
    assert [row.name for row in case.tensors] == ["out"]
    assert compare(reference, writing_kernel(slice(-1)), args).verdict == "fail"


def test_a_kernel_that_adds_to_its_output_fails_though_that_was_zeros(compare):
    def reference(out, x):
        out.copy_(silu_and_mul(x))

    def adding(out, x):
        out.data += silu_and_mul(x.data)

    case = compare(reference, adding, (torch.zeros(7, 64).bfloat16(), X)).cases[0]
    assert case.verdict == "fail"
    assert case.trigger


@pytest.mark.parametrize(
    "kernel",
    [
        writing_kernel(),
        operator,
        torch.ops.parity_tests.silu_and_mul,
        lambda x, *, out: writing_kernel()(out, x),
    ],
    ids=["first", "custom_op", "torch.ops", "keyword"],
)
def test_an_output_that_only_the_kernel_takes_is_allocated(kernel):
    report = parity.assert_parity(silu_and_mul, kernel, X, contract={"outputs": ["out"]})
    assert {"lengths", "widths"} <= {p.name for p in report.cases[0].probes if p.status == "pass"}


def test_an_allocated_output_is_filled_with_nan(compare):
    report = compare(silu_and_mul, writing_kernel(slice(-1)), X, contract={"outputs": "out"})
    assert (report.verdict, report.cases[0].failures[0].question) == ("fail", "finite")


@pytest.mark.parametrize(("updates", "verdict"), [(True, "pass"), (False, "fail")])
def test_results_in_place_under_the_kernels_own_names(updates, verdict):
    def reference(x, residual):
        return F.rms_norm(x + residual, x.shape[-1:], eps=1e-6), x + residual

    def kernel(hidden, skip):
        total = hidden.data + skip.data
        skip.data.copy_(total if updates else skip.data)
        hidden.data.copy_(F.rms_norm(total, total.shape[-1:], eps=1e-6))

    args, contract = (X, randn(7, 128, seed=1).bfloat16()), {"outputs": ["hidden", "skip"]}
    report = parity.compare(reference, kernel, args, contract=contract)
    assert report.verdict == verdict, report.summary
    assert updates or report.diagnosis.cause == "it never updates skip"


def test_an_output_excuses_no_write_to_another_argument(compare):
    def kernel(out, x):
        writing_kernel()(out, x)
        x.data.zero_()

    assert "its input x" in compare(silu_and_mul, kernel, X, contract={"outputs": "out"}).summary


@pytest.mark.parametrize(
    ("outputs", "message"), [(["otu"], "Did you mean 'out'"), (["out", "x"], "Name one for each")]
)
def test_outputs_that_do_not_fit(outputs, message):
    with pytest.raises(parity.SpecError, match=message):
        parity.compare(silu_and_mul, writing_kernel(), X, contract={"outputs": outputs})


def test_a_kernel_that_returns_nothing_is_told_of_the_contract(compare):
    def in_place(x):
        x.data.relu_()

    assert "contract: {outputs: [x]}" in str(compare(lambda x: x.relu(), in_place, X))


def test_in_a_spec(tmp_path):
    (tmp_path / "kernel.py").write_text(
        "import torch\n"
        "def model(config, inputs):\n"
        "    return lambda x, scale=1.0: x.tanh() * scale, lambda rows=3: torch.randn(rows, 8)\n"
        "def kernel(out, x, scale=1.0):\n"
        "    out.data[:100] = (x.data.tanh() * scale)[:100]\n"
        "def optimize(module):\n"
        "    return kernel\n"
    )
    candidate = {"python": f"{tmp_path}/kernel.py:optimize", "contract": {"outputs": ["out"]}}
    spec = {"model": f"{tmp_path}/kernel.py:model", "candidate": candidate}
    assert parity.run(spec | {"vary": {"rows": [100], "scale": 2.0}}).verdict == "pass"
    assert "rows is above 100" in parity.run(spec).cases[0].trigger


def detached(x):
    return x.detach().sigmoid() * x.detach()


def test_a_kernel_with_no_backward_has_its_forward_checked(compare):
    case = parity.assert_parity(F.silu, detached, X).cases[0]
    assert "no backward" in case.coverage.unchecked["gradients"]
    assert compare(F.gelu, detached, X).verdict == "fail"


@pytest.mark.parametrize(
    "options",
    [
        {"args": X, "checks": ["forward", "backward"]},
        {"args": X, "mode": "train"},
        {"args": X.clone().requires_grad_()},
    ],
    ids=["asked for", "train mode", "requires_grad"],
)
def test_it_fails_where_a_backward_is_wanted(compare, options):
    assert compare(F.silu, detached, **options).cases[0].failures[0].kind == "input_grad"


def test_a_graph_that_is_cut_inside_a_model_fails(compare):
    class Cut(nn.Module):
        def forward(self, x):
            return detached(x)

    layer = nn.Linear(8, 8)
    report = compare(nn.Sequential(layer, nn.SiLU()), nn.Sequential(layer, Cut()), randn(4, 8))
    assert report.verdict == "fail"


def test_only_the_inputs_that_were_marked_need_gradients(compare):
    def kernel(factor):
        return with_backward(torch.mul, lambda upstream, x, y: (upstream * y * factor, None))

    x, y = randn(4, 8), randn(4, 8, seed=1)
    assert compare(torch.mul, kernel(1), (x, y)).verdict == "fail"
    parity.assert_parity(torch.mul, kernel(1), (x.requires_grad_(), y))
    assert compare(torch.mul, kernel(1.01), (x, y)).verdict == "fail"


def test_a_detached_metric_names_its_line_and_excuses_no_other_gradient(compare):
    def reference(x):
        return {"loss": x.square().mean(-1), "metric": x.abs().mean(-1)}

    def kernel(factor):
        squares = with_backward(torch.square, lambda upstream, x: upstream * x * factor)
        return lambda x: {"loss": squares(x).mean(-1), "metric": x.detach().abs().mean(-1)}

    report = parity.compare(reference, kernel(2), X)
    assert report.verdict == "fail"
    assert "contract: {detaches: [metric]}" in report.summary
    assert report.diagnosis.cause_kind == "gradient"
    parity.assert_parity(reference, kernel(2), X, contract={"detaches": ["metric"]})
    assert compare(reference, kernel(2.2), X, contract={"detaches": ["metric"]}).verdict == "fail"
