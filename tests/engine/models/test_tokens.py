"""Drawn padding and labels."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parity.models.tokens import draw_real, next_token_labels


@settings(deadline=None, derandomize=True, database=None)
@given(st.integers(1, 5), st.integers(2, 20), st.sampled_from(["right", "left", "holes"]))
def test_padding_hides_something_and_leaves_one_position_to_every_row(batch, length, padding):
    torch.manual_seed(batch * length)
    real = draw_real(batch, length, padding)
    assert not real[-1].all()
    assert real[:, -1 if padding == "left" else 0].all()
    if padding != "holes":
        assert torch.equal(real, real.sort(descending=padding == "right").values)


def test_the_last_left_pad_does_not_predict_the_first_real_token():
    real = torch.tensor([[False, False, True, True, False]])
    labels = next_token_labels(torch.arange(5)[None], real)
    assert labels.tolist() == [[-100, -100, -100, 3, -100]]
