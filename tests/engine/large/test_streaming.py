"""A streamed run gives what a run of a whole copy gives."""

import gc
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.comparison.from_spec import pair_of_case
from parity.sides.request import Request
from parity.sides.runner import Placement
from parity.sides.torch.arithmetic import slices
from parity.sides.torch.arithmetic.half_products import fast_half_products
from parity.sides.torch.gradients import condensed
from parity.sides.torch.weights import storage
from parity.spec.cases import expand
from parity.spec.loading import load_specs
from tests.engine.large.candidates import llama

GPT2 = {"model": "gpt2-lm", "config": {"n_embd": 48, "n_layer": 3, "n_head": 2}}


def pair_of(spec):
    return pair_of_case(expand(load_specs(spec))[0])


@pytest.mark.parametrize("spec", [llama(dtype="bfloat16"), GPT2], ids=["llama", "tied and fused"])
@pytest.mark.parametrize("group", [1, 7])
def test_the_streamed_oracle_is_that_of_a_whole_float64_copy(spec, group, monkeypatch):
    monkeypatch.setattr(slices, "_CPU_SLICE", 500)
    pair = pair_of(spec)
    request = Request(example=pair.example, dtype=torch.float64, grad=True, backward=True)
    for side in (pair.reference, pair.candidate):
        assert side.instance(torch.float64, streamed=True).streamed
        whole = side.instance(torch.float64).run(request).tensors
        streamed = side.run(replace(request, condense=group)).tensors
        assert streamed.keys() == whole.keys()
        for key, expected in whole.items():
            if key.kind == "param_grad" and group > 1 and storage.is_matrix(expected):
                expected = condensed(expected, group)
            torch.testing.assert_close(streamed[key], expected, rtol=1e-9, atol=1e-11)


def test_a_side_whose_weights_stay_on_the_host_gives_the_same_bits():
    pair = pair_of(llama())
    request = Request(example=pair.example, grad=True, backward=True)
    sent = replace(pair.candidate, placement=Placement(weights_on_host=True))
    assert sent.instance().streamed
    torch.testing.assert_close(
        sent.run(request).tensors, pair.candidate.run(request).tensors, rtol=0, atol=0
    )


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.integers(1, 70), st.integers(2, 40), st.data())
def test_no_element_of_a_gradient_is_left_out(rows, group, data):
    values = torch.zeros(rows, 3)
    values[data.draw(st.integers(0, rows - 1)), 1] = 1
    assert condensed(values, group).abs().max() >= 0.49 * group**-0.5


@pytest.mark.parametrize("shape", [(5, 300, 400), (400, 5, 300), (2, 3, 4), (0, 300, 400)])
@pytest.mark.parametrize("transposed", [False, True])
def test_fast_half_products_round_once(shape, transposed):
    rows, inner, columns = shape
    torch.manual_seed(0)
    first, second = torch.randn(rows, inner).bfloat16(), torch.randn(inner, columns).bfloat16()
    second = second.T.contiguous().T if transposed else second
    with fast_half_products(torch.bfloat16):
        found = first @ second
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            first @ torch.ones(inner + 1, 2**15, dtype=torch.bfloat16)
    assert found.dtype == torch.bfloat16
    torch.testing.assert_close(
        found.double(), first.double() @ second.double(), rtol=2**-8, atol=1e-4
    )


def test_weights_on_disk_give_the_same_results_and_leave_no_file(monkeypatch):
    def outputs():
        pair = pair_of(llama(dtype="bfloat16"))
        storage._release()
        return pair.reference.run(Request(example=pair.example)).outputs, len(storage._on_disk)

    in_memory, none = outputs()
    monkeypatch.setattr(storage, "MEMORY_SHARE", 0)
    on_disk, some = outputs()
    assert none == 0 < some
    torch.testing.assert_close(on_disk, in_memory, rtol=0, atol=0)
    gc.collect()
    assert not storage._on_disk and not list(storage.folder().iterdir())


def test_a_sharded_checkpoint_is_loaded_tensor_by_tensor(tmp_path, monkeypatch):
    saved = pair_of(llama()).reference.plain
    saved.save_pretrained(tmp_path / "model", max_shard_size="100KB")
    assert len(list((tmp_path / "model").glob("*.safetensors"))) > 2
    monkeypatch.setattr(storage, "MEMORY_SHARE", 0)
    spec = {"model": "hf", "pretrained": str(tmp_path / "model"), "dtype": "bfloat16"}
    loaded = pair_of(spec).reference.plain
    expected = {name: t.bfloat16() for name, t in saved.state_dict().items()}
    torch.testing.assert_close(loaded.state_dict(), expected, rtol=0, atol=0)
    matrices = [t for t in loaded.parameters() if storage.is_matrix(t)]
    assert all(t.untyped_storage() in storage._on_disk for t in matrices)
