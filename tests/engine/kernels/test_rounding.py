"""Rounding that a sound kernel has and its reference lacks, each beside a real fault."""

import gc
import itertools

import pytest
import torch
import torch.nn.functional as F
from transformers.models.llama import modeling_llama

import parity
from parity.sides.torch.titles import title
from tests.engine.search.planted import randn, with_backward


@pytest.mark.parametrize(("left", "verdict"), [(0, "pass"), (1e-4, "fail")])
def test_a_gradient_that_is_exactly_zero_in_the_reference(compare, left, verdict):
    def backward(upstream, x, gate):
        assert x.dtype == torch.float32
        return upstream * x.cos(), upstream * x * 3 / 3 - upstream * x + left

    kernel = with_backward(lambda x, gate: x.sin(), backward)
    args = randn(8, 32), randn(8, 32, seed=1)
    report = compare(lambda x, gate: x.sin() + 0 * gate, kernel, args, probes="none")
    assert report.verdict == verdict, report.summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_a_reference_that_computes_in_float64(compare, factor, verdict):
    def reference(logits, *rest):
        return F.ctc_loss(logits.double().log_softmax(-1), *rest).to(logits.dtype)

    def kernel(logits, *rest):
        return F.ctc_loss((logits * factor).log_softmax(-1), *rest)

    targets = torch.randint(1, 20, (3, 10), generator=torch.Generator().manual_seed(0))
    args = randn(50, 3, 20), targets, torch.tensor([50, 44, 37]), torch.tensor([10, 8, 5])
    report = compare(reference, kernel, args)
    assert report.verdict == verdict, report.summary


def test_a_function_that_opts_out_of_compiling_is_not_taken_for_compiled():
    parity.assert_parity(F.silu, torch.compiler.disable(lambda x: x * x.sigmoid()), randn(4, 8))


def test_one_line_names_all_that_is_overwritten(compare):
    @torch.no_grad()
    def kernel(q, k):
        assert len(q) == len(k)
        return q.mul_(2), k * 2 if k.shape[-1] == 8 else k.mul_(2)

    case = compare(lambda q, k: (q + q, k + k), kernel, (randn(4, 8), randn(4, 8, seed=1))).cases[0]
    assert [each.message for each in case.findings if each.verdict == "fail"] == [
        "it changes its input k, its input q, and the reference does not; if that is by design, "
        "add `contract: {overwrites: [k, q]}` to the candidate"
    ]


def test_what_a_garbage_collection_runs_is_not_the_candidates_code():
    def kernel(x):
        # Enough new objects for a collection, in one dtype only.
        list(map(list, itertools.repeat((), 2000 * (x.itemsize - 4))))
        return x * x.sigmoid()

    gc.callbacks.append(lambda phase, info: info["generation"] + 1)
    try:
        assert parity.assert_parity(F.silu, kernel, randn(4, 8)).cases[0].coverage.logic
    finally:
        gc.callbacks.pop()


def test_a_function_that_transformers_has_wrapped_keeps_its_name():
    assert title(modeling_llama.apply_rotary_pos_emb) == "apply_rotary_pos_emb"
