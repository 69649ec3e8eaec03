"""What a contract allows, that it allows no more, and that failures name the line to add."""

import pytest
import torch
import torch.nn.functional as F
from huggingface_hub import hf_hub_download
from torch import nn

import parity


def test_the_candidate_is_never_called_in_another_dtype():
    seen = set()

    def kernel(x):
        seen.add(x.dtype)
        return F.silu(x) * 1.1

    contract = {"dtypes": [torch.float16]}
    assert (
        parity.compare(F.silu, kernel, torch.randn(8, 32).half(), contract=contract).verdict
        == "fail"
    )
    assert seen == {torch.float16}


def test_a_kernel_that_misreads_another_dtype_is_judged_in_its_own(compare):
    def kernel(x):
        return F.silu(x if x.dtype == torch.float16 else x.flip(-1))

    sides = F.silu, kernel, torch.randn(8, 32).half()
    coverage = parity.assert_parity(*sides).cases[0].coverage
    assert "misread" in coverage.not_checked["logic below rounding"]
    assert compare(F.gelu, *sides[1:]).verdict == "fail"


@pytest.mark.parametrize(
    ("shapes", "lengths"), [("fixed", {32}), ({"x": {1: 16}}, {16, 32, 48, 144, 4368})]
)
def test_the_candidate_gets_only_the_shapes_that_it_takes(compare, shapes, lengths):
    seen = set()

    def kernel(x):
        seen.add(x.shape[1])
        return x * x.sigmoid()

    report = compare(
        lambda x: F.silu(x),
        kernel,
        torch.randn(2, 32, 8),
        probes=["lengths"],
        contract={"shapes": shapes},
    )
    assert seen == lengths
    assert report.verdict == ("inconclusive" if shapes == "fixed" else "pass")


class InPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, factor):
        result, ctx.factor = x * 3, factor
        x.data.zero_()
        return result

    @staticmethod
    def backward(ctx, upstream):
        return upstream.mul_(ctx.factor), None


def test_overwriting_fails_with_the_line_to_add_and_that_line_hides_no_fault(compare):
    def verdict_on(factor, **options):
        return compare(
            lambda x: x * 3, lambda x: InPlace.apply(x, factor), torch.randn(8, 32), **options
        )

    assert "`contract: {overwrites: [upstream, x]}`" in verdict_on(3).summary
    assert verdict_on(3, contract={"overwrites": ["x"]}).verdict == "fail"
    assert verdict_on(3, contract={"overwrites": ["upstream", "x"]}).verdict == "pass"
    assert verdict_on(3.1, contract={"overwrites": ["upstream", "x"]}).verdict == "fail"


class Pooled(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.pooler = nn.Linear(8, 8), nn.Linear(8, 8)

    def forward(self, x):
        return {"hidden": (hidden := self.body(x)), "pooled": self.pooler(hidden[0])}


def test_an_omitted_output_is_left_out_of_the_gradients_too(compare):
    reference = Pooled()

    def verdict_on(factor, **options):
        return compare(
            reference,
            lambda x: {"hidden": reference.body(x) * factor},
            torch.randn(4, 8),
            **options,
        )

    assert "`contract: {omits: [pooled]}`" in verdict_on(1).summary
    assert verdict_on(1, contract={"omits": "pooled"}).verdict == "pass"
    assert verdict_on(1.01, contract={"omits": "pooled"}).verdict == "fail"


def test_the_stock_minilm_file_passes_without_its_pooler():
    candidate = {
        "name": "onnx",
        "file": hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx"),
    }
    spec = {
        "model": "hf",
        "pretrained": "sentence-transformers/all-MiniLM-L6-v2",
        "probes": "none",
        "diagnose": False,
    }
    assert "omits: [pooler_output]" in parity.run(spec | {"candidate": candidate}).summary
    report = parity.run(
        spec | {"candidate": candidate | {"contract": {"omits": ["pooler_output"]}}}
    )
    assert report.verdict == "pass", report.summary


@pytest.mark.parametrize(
    ("contract", "message"),
    [
        ({"dtype": ["float16"]}, "Did you mean 'dtypes'"),
        ({"dtypes": ["float16"]}, "Set dtype to float16"),
        ({"overwrites": ["logit"]}, "Did you mean 'logits'"),
        ({"omits": ["pooler"]}, "No output named 'pooler'"),
        ({"shapes": "any"}, "Write fixed, or divisors"),
        ({"shapes": {"logits": {1: 5}}}, "axis 1 of logits to be a multiple of 5"),
        ({"shapes": {"logits": {4: 2}}}, "logits has no axis 4"),
        ({"shapes": {"logits": {1: 0}}}, "greater than or equal to 1"),
    ],
)
def test_a_wrong_contract_is_refused_with_the_fix(compare, contract, message):
    with pytest.raises(parity.SpecError, match=message):
        compare(
            lambda logits: logits * 2,
            lambda logits: logits + logits,
            torch.randn(4, 8),
            contract=contract,
        )
