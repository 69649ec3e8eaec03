"""Sides that draw tokens are compared by their distributions."""

import pytest
import torch

import parity
from tests.engine.search.planted import randn

LOGITS, P = 2 * randn(4, 100), torch.linspace(0.5, 0.95, 4)


def top_p(logits, p, *, own_share=1, stable=True):
    """Not `stable`, the last of tied tokens comes first."""
    logits = logits if stable else logits.flip(-1)
    ordered, places = logits.sort(dim=-1, descending=True, stable=True)
    chances = ordered.float().softmax(-1)
    dropped = chances.cumsum(-1) - own_share * chances >= p[:, None]
    dropped[:, 0] = False
    kept = torch.empty_like(logits).scatter(1, places, ordered.masked_fill(dropped, -torch.inf))
    return kept if stable else kept.flip(-1)


def reference(logits, p):
    return torch.multinomial(top_p(logits, p).float().softmax(-1), 1)[:, 0]


def sampler(filtered):
    def kernel(logits, p):
        chances = filtered(logits, p).float().softmax(-1)
        return (chances / torch.empty_like(chances).exponential_()).argmax(-1)

    return kernel


@pytest.mark.parametrize("seed", range(3))
def test_another_way_to_draw_passes(seed):
    case = parity.assert_parity(reference, sampler(top_p), (LOGITS, P), seed=seed).cases[0]
    assert "under 1e-06" in case.findings[0].message


FAULTS = {
    "the last token dropped": (lambda x, p: top_p(x, p, own_share=0), "in 0.0%"),
    "one token too many": (lambda x, p: top_p(x, p + 0.01), "which the reference cannot give"),
    "greedy": (lambda x, p: top_p(x, 0 * p), "of 2,048 calls"),
    "another temperature": (lambda x, p: top_p(x, p) * 1.5, "draws"),
}


@pytest.mark.parametrize("name", FAULTS)
def test_a_fault(name):
    filtered, message = FAULTS[name]
    report = parity.compare(reference, sampler(filtered), (LOGITS, P))
    assert report.verdict == "fail"
    assert message in report.summary


def test_a_rare_token_outside_a_sorted_support_fails():
    def among_sorted(logits, count=40):
        values, places = logits.topk(count)
        return places.gather(1, torch.multinomial(values.softmax(-1), 1))

    report = parity.compare(among_sorted, lambda logits: among_sorted(logits, 41), LOGITS)
    assert "which the reference cannot give" in report.summary


def test_a_flat_vocabulary_in_which_no_token_repeats():
    def draw(logits, temperature=1.0):
        return torch.multinomial((logits / temperature).softmax(-1), 1)

    logits = randn(1, 4000)
    parity.assert_parity(draw, lambda logits: draw(logits + 1), logits)
    assert "less likely" in parity.compare(draw, lambda logits: draw(logits, 2.0), logits).summary


def test_ties_at_the_edge_may_be_kept_in_either_order():
    args = LOGITS.round(), P
    parity.assert_parity(reference, sampler(lambda x, p: top_p(x, p, stable=False)), args)
    fault = sampler(lambda x, p: top_p(x, p * 0.8, stable=False))
    assert parity.compare(reference, fault, args).verdict == "fail"


@pytest.mark.parametrize(
    "logits", [LOGITS, (2 * randn(4, 1000)).bfloat16()], ids=["float32", "tied"]
)
def test_a_filter_may_keep_ties_in_either_order(logits):
    def other_order(logits, p, own_share=1):
        return top_p(logits, p, stable=False, own_share=own_share).detach()

    parity.assert_parity(top_p, other_order, (logits, P))
    report = parity.compare(top_p, lambda logits, p: other_order(logits, p, 0), (logits, P))
    assert report.verdict == "fail"
    assert "padd" not in str(report)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail")])
def test_an_output_that_is_not_drawn_is_compared_as_usual(compare, factor, verdict):
    def with_chances(draw, factor):
        return lambda logits, p: (draw(logits, p), (logits * factor).softmax(-1))

    report = compare(with_chances(reference, 1), with_chances(sampler(top_p), factor), (LOGITS, P))
    assert report.verdict == verdict, report.summary


def test_a_generator_or_a_seed_among_the_arguments():
    def with_generator(logits, generator, seed):
        return torch.multinomial(logits.softmax(-1), 1, generator=generator)

    def with_seed(logits, generator, seed):
        return with_generator(logits, torch.Generator().manual_seed(seed + 99), seed)

    parity.assert_parity(with_generator, with_seed, (LOGITS, torch.Generator(), 3))
