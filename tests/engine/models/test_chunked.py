"""Chunked attention against torch's plain back end, and the patch that installs it."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.candidates.chunked_patch.patch import chunked_sdpa
from parity.models.sdpa.backends import math_attention
from parity.models.sdpa.chunked import chunked_attention


def output_and_gradients(attention, tensors, **kwargs):
    leaves = [each.clone().requires_grad_(each.is_floating_point()) for each in tensors]
    torch.manual_seed(1)
    output = attention(*leaves, **kwargs)
    output.backward(torch.randn(output.shape).to(output.dtype))
    return output, [leaf.grad for leaf in leaves]


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(
    batch=st.lists(st.integers(1, 3), max_size=2),
    heads=st.sampled_from([(1, 1), (4, 4), (4, 2), (3, 1)]),
    lengths=st.tuples(st.integers(1, 13), st.integers(1, 13)),
    blocks=st.tuples(st.integers(1, 14), st.integers(1, 14)),
    mask=st.sampled_from(["none", "causal", "bool", "float", "per key", "per query"]),
    dropout=st.sampled_from([0.0, 0.0, 0.3]),
    scale=st.sampled_from([None, 30.0]),
)
def test_it_is_the_same_function_for_any_tiling(
    batch, heads, lengths, blocks, mask, dropout, scale
):
    torch.manual_seed(0)
    queries, keys = lengths
    shapes = [(heads[0], queries, 5), (heads[1], keys, 5), (heads[1], keys, 3)]
    tensors = [torch.randn(*batch, *shape, dtype=torch.float64) for shape in shapes]
    bias = torch.randn(heads[0], queries, keys, dtype=torch.float64)
    masks = {
        "bool": bias > 0,
        "float": bias.masked_fill(bias < -0.5, -math.inf),
        "per key": bias[:1, :1],
        "per query": bias[0, :, :1],
    }
    tensors += [masks[mask]] if mask in masks else []
    kwargs = {
        "is_causal": mask == "causal",
        "dropout_p": dropout,
        "scale": scale,
        "enable_gqa": True,
    }
    expected = output_and_gradients(math_attention, tensors, **kwargs)
    found = output_and_gradients(
        chunked_attention, tensors, query_block=blocks[0], key_block=blocks[1], **kwargs
    )
    torch.testing.assert_close(found, expected, rtol=1e-9, atol=1e-9)


@pytest.mark.parametrize("value", [-1e9, torch.finfo(torch.float32).min])
def test_a_row_hidden_by_a_finite_value_has_the_right_gradients(value):
    torch.manual_seed(0)
    mask = torch.zeros(9, 9).index_fill(0, torch.tensor([2]), value)
    tensors = [*torch.randn(3, 2, 9, 4), mask]
    torch.testing.assert_close(
        output_and_gradients(chunked_attention, tensors, key_block=4),
        output_and_gradients(math_attention, tensors),
    )


def test_statistics_are_float32_for_half_inputs():
    # 70,000 equal weights overflow a float16 sum.
    query, key = torch.zeros(1, 1, 2).half(), torch.zeros(1, 70_000, 2).half()
    output = chunked_attention(query, key, key + 1, key_block=4096)
    assert output.dtype == torch.float16 and output.eq(1).all()


def test_nothing_as_large_as_the_scores_is_kept_for_the_backward_pass():
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.numel()), lambda t: t):
        chunked_attention(*torch.randn(3, 1, 512, 8, requires_grad=True), is_causal=True)
    assert max(saved) == 512 * 8


@pytest.mark.parametrize(
    ("mask", "error"),
    [(torch.ones(4, 4, dtype=torch.int64), TypeError), (torch.zeros(4, 5), RuntimeError)],
)
def test_an_unfit_mask_is_refused(mask, error):
    with pytest.raises(error):
        chunked_attention(*torch.randn(3, 1, 4, 2), mask)


def test_the_patch_is_undone_even_after_an_error():
    original = F.scaled_dot_product_attention
    tensors = torch.randn(3, 1, 4, 2, requires_grad=True)
    with pytest.raises(KeyError), chunked_sdpa(key_block=2), torch.profiler.profile() as profile:
        assert F.scaled_dot_product_attention.__wrapped__ is original
        F.scaled_dot_product_attention(*tensors)
        raise KeyError
    assert "ChunkedAttention" in {event.name for event in profile.events()}
    assert F.scaled_dot_product_attention is original
    assert torch.backends.mha.get_fastpath_enabled()
