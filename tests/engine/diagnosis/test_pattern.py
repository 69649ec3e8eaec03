import pytest
import torch

import parity
from parity.diagnosis.pattern import Difference, describe
from tests.engine.diagnosis.models import Attention, diagnosed, patch, tanh_gelu

AXES = ("batch", "head", "position", "feature")


@pytest.mark.parametrize(
    ("where", "text"),
    [
        ((..., slice(128, None), slice(None)), "from position 128 on"),
        ((slice(None), 3), "only head 3"),
        ((-1,), "only the last row"),
        ((0, 1), "only row 0, only head 1"),
        ((..., slice(0, None, 16), slice(None)), "only one position in 16, from 0"),
        ((...,), None),
    ],
)
def test_the_region_is_named_by_its_axes(where, text):
    torch.manual_seed(0)
    reference = torch.randn(3, 6, 140, 4)
    candidate = reference.clone()
    candidate[where] += torch.rand_like(candidate[where]) + 0.1 * reference[where].sign() - 0.5
    assert describe(Difference(reference, candidate, 1e-6, axes=AXES)) == text


def test_a_factor_and_an_offset_are_seen_through_rounding():
    reference = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    scaled, moved = ((t).half().float() for t in (reference * 1.01, reference + 0.25))
    assert describe(Difference(reference, scaled, 0.01)) == "a constant factor of 1.01"
    assert describe(Difference(reference, moved, 0.01)) == "a constant offset of 0.25"


def test_one_head_is_seen_before_the_projection_mixes_it_in():
    def mix(self, scores, value):
        sharper = torch.tensor([1.0, 1, 1, 2]).to(scores)[:, None, None]
        return Attention.mix(self, scores.clamp(min=-1e30) * sharper, value)

    found = diagnosed(lambda model: patch(model.layers[0].attention, mix=mix))
    assert "only head 3 in the input of layers.0.attention.out" in found.pattern


def test_the_first_nan_and_its_source():
    def mix(self, scores, value):
        weights = (scores + 1000).exp()
        return weights / weights.sum(-1, keepdim=True) @ value

    found = diagnosed(lambda model: patch(model.layers[1].attention, mix=mix))
    assert found.module == "layers.1.attention"
    assert found.pattern == (
        "the first NaN is at logits[0, 0, 0] and comes from div in layers.1.attention, "
        "after an overflow at exp in layers.1.attention"
    )


def test_tokens_are_compared_at_real_positions():
    tokens = diagnosed(tanh_gelu).tokens
    assert (tokens.positions, tokens.top_token_differs, len(tokens.kl)) == (17, 0, 10)
    assert 0 < tokens.mean_kl <= tokens.max_kl < 1e-6


def test_divergence_by_position():
    def reference(x):
        return {"logits": x * 1}

    def candidate(x):
        return {"logits": torch.cat([x[:, :3], -x[:, 3:]], 1)}

    x = torch.randn(2, 5, 9, generator=torch.Generator().manual_seed(0))
    tokens = parity.compare(reference, candidate, x).diagnosis.tokens
    expected = (x.softmax(-1) * (x.log_softmax(-1) - (-x).log_softmax(-1))).sum(-1).amax(0)
    assert tokens.top_token_differs == 4
    assert tokens.kl == pytest.approx([0, 0, 0, *expected[3:].tolist()], rel=0.01)
