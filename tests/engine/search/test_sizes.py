import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import parity
from parity.probes.sizes.rules import rule_for
from tests.engine.search.planted import found_by, randn


def rms_norm(x, gain):
    return x * (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * gain


def blocked_norm(fault):
    def kernel(x, gain):
        block = 1 << (x.shape[-1] - 1).bit_length()
        total = x.square().sum(-1, keepdim=True)
        return x * (total / (block if fault else x.shape[-1]) + 1e-6).rsqrt() * gain

    return kernel


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_division_by_the_block_size_is_found_with_its_trigger_and_cause(dtype):
    case = found_by("widths", rms_norm, blocked_norm, (randn(6, 64), randn(64)), dtype=dtype)
    assert "only when the width of x is not a power of two" in case.summary
    assert case.diagnosis.cause_kind == "padded-block"


def test_a_last_block_that_is_dropped():
    def kernel(fault):
        return lambda x: x[:, : x.shape[1] // 8 * 8 if fault and x.shape[1] > 8 else None].sum(1)

    case = found_by("lengths", lambda x: x.sum(1), kernel, randn(2, 32, 8))
    assert "is above 8 and not a multiple of it" in case.summary
    assert case.diagnosis.cause_kind == "dropped-tail"


def test_a_table_that_ends_is_found_on_a_long_input():
    def kernel(fault):
        return lambda x: x * (torch.arange(x.shape[1]) % (2048 if fault else 2**30)).cos()[:, None]

    case = found_by("lengths", kernel(False), kernel, randn(2, 12, 4))
    assert "2048" in case.summary.replace(",", "")


def test_queries_and_keys_get_different_lengths():
    def reference(q, k, v):
        return F.scaled_dot_product_attention(q, k, v)

    def kernel(fault):
        return lambda q, k, v: reference(
            q, *(t[:, :, : q.shape[2] if fault else None] for t in (k, v))
        )

    args = tuple(randn(3, 2, 2, 16, 8))
    assert parity.compare(reference, kernel(False), args).verdict == "pass"
    assert parity.compare(reference, kernel(True), args, diagnose=False).verdict == "fail"


def test_a_kernel_that_refuses_a_size_aloud_passes_and_is_searched_where_it_accepts():
    def kernel(fault):
        def run(x, gain):
            assert x.shape[-1] % 16 == 0, "the width must be a multiple of 16"
            return blocked_norm(fault)(x, gain)

        return run

    args = randn(6, 64), randn(64)
    case = parity.compare(rms_norm, kernel(False), args).cases[0]
    assert case.verdict == "pass"
    assert "For the width of x, after a refusal, it was given multiples of 16." in case.notes
    found_by("widths", rms_norm, kernel, args, diagnose=False)


def test_fixed_shapes_in_the_contract_stop_the_search():
    args, contract = (randn(6, 64), randn(64)), {"shapes": "fixed"}
    assert parity.compare(rms_norm, blocked_norm(True), args, contract=contract).verdict == "pass"


@settings(derandomize=True, max_examples=60)
@given(st.integers(1, 6), st.integers(1, 40), st.integers(1, 63))
def test_a_stated_block_size_is_the_real_one(power, blocks, rest):
    block = 2**power
    failing = blocks * block + rest % (block - 1 or 1) + 1
    rule = rule_for(lambda size: size % block != 0, failing=failing, given=64)
    assert rule in (None, "is odd", f"is not a multiple of {block}")
    assert rule != "is odd" or block == 2


def test_heads_and_their_width_are_not_grown_into_thousands():
    shapes = set()

    def kernel(q):
        shapes.add(q.shape)
        return q.tanh()

    parity.compare(torch.tanh, kernel, randn(2, 4, 10, 16))
    assert [max(sizes) for sizes in zip(*shapes, strict=True)] == [129, 129, 4353, 129]
