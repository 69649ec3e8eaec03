import pytest
import torch

from tests.engine.blocks import Block, Fused, activations, block, padding, variant

FORMS = {
    "true is real": (lambda mask: mask, lambda mask: mask),
    "true is padding": (lambda mask: ~mask, lambda mask: ~mask),
    "additive": (lambda mask: (~mask)[:, None, None] * -1e4, lambda mask: mask[:, 0, 0] == 0),
    "ones and zeros": (lambda mask: mask.long(), lambda mask: mask.bool()),
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("side", ["left", "right"])
def test_padded_positions_may_differ_by_any_amount(compare, form, causal, side):
    encode, decode = FORMS[form]
    plain = block(causal=causal)
    fused = Fused(plain)

    def unpadded(x, m):
        return fused(x, decode(m)) * decode(m)[..., None]

    args = activations(), encode(padding(side))
    case = compare(lambda x, mask: plain(x, decode(mask)), unpadded, args, probes="none").cases[0]
    assert case.verdict == "pass", case.summary
    assert case.tensors[0].left_out == 4 * 16
    assert "Padding is left out" in case.notes[0]


def test_lengths_mark_padding_too(compare):
    plain = block()

    def reference(x, lengths):
        return plain(x, torch.arange(12) < lengths[:, None])

    def unpadded(x, lengths):
        return reference(x, lengths) * (torch.arange(12) < lengths[:, None])[..., None]

    assert compare(reference, unpadded, (activations(), torch.tensor([12, 7]))).verdict == "pass"


def test_a_candidate_that_ignores_padding_fails(compare):
    reference = block()
    careless = variant(reference, visible=lambda self, n, mask: Block.visible(self, n, None))
    assert "padding leaks" in compare(reference, careless, (activations(), padding())).summary


def test_a_mask_that_only_selects_is_not_taken_for_padding(compare):
    def gated(x, mask, factor=1.0):
        return torch.where(mask[..., None], x.tanh(), x.sin() * factor)

    for mask in (padding(), ~padding()):
        assert (
            compare(gated, lambda x, m: gated(x, m, 1.01), (activations(), mask)).verdict == "fail"
        )


def test_the_key_padding_of_cross_attention_hides_no_output(compare):
    def cross(x, memory, mask):
        return (x @ memory.mT).masked_fill(~mask[:, None], -torch.inf).softmax(-1) @ memory

    def wrong(x, memory, mask):
        return cross(x, memory, mask) * mask[..., None]

    assert (
        compare(cross, wrong, (activations(), torch.randn(2, 12, 16), padding())).verdict == "fail"
    )


def test_nan_at_a_padded_position_fails_since_the_next_layer_would_spread_it(compare):
    plain = block()

    def poisoned(x, mask):
        return plain(x, mask).masked_fill(~mask[..., None], torch.nan)

    assert compare(plain, poisoned, (activations(), padding())).verdict == "fail"


@pytest.mark.filterwarnings("ignore:The PyTorch API of nested tensors")
def test_a_reference_that_zeroes_its_padding_does_not_demand_it(compare):
    layer = torch.nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    nested, dense = (torch.nn.TransformerEncoder(layer, 1, None, on) for on in (True, False))
    masks = {"src_key_padding_mask": ~padding()}
    assert compare(nested, dense, activations(), masks, probes="none").verdict == "pass"
    # Its one real difference, which the probe tries last.
    summary = compare(nested, dense, activations(), masks).summary
    assert "hides a whole row: under no_grad, the output is NaN" in summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_the_label_that_the_last_left_pad_predicts_is_ignored(compare, factor, verdict):
    def language_model(body, factor=1):
        def call(x, mask, labels):
            logits = body(x, mask)
            return logits, torch.nn.functional.cross_entropy(
                logits[:, :-1].mT, labels[:, 1:]
            ) * factor

        return call

    plain, mask = block(causal=True), padding("left")
    args = activations(), mask, torch.randint(16, (2, 12)).masked_fill(~mask, -100)
    case = compare(language_model(plain), language_model(Fused(plain), factor), args).cases[0]
    assert case.verdict == verdict
    assert "those that a padded position predicts were ignored" in case.notes[0]


def test_a_layer_that_ignores_its_mask_may_be_unpadded_and_one_that_applies_it_may_not(compare):
    def unpadded(x, attention_mask):
        return x.tanh() * attention_mask[..., None]

    def plain(x, attention_mask):
        return x.tanh()

    args = activations(), padding()
    assert compare(plain, unpadded, args).verdict == "pass"
    assert compare(unpadded, plain, args).verdict == "fail"
