"""Options at their defaults, values that trained models hold, and several faults at once."""

import pytest
import torch
import torch.nn.functional as F

import parity
from tests.engine.search.planted import found_by, randn
from tests.engine.search.test_valid_calls import attend

LOSS = randn(8, 32), torch.arange(8) * 3


def loss(logits, target, label_smoothing=0.0, reduction="mean", weight=None):
    return F.cross_entropy(
        logits, target, weight, reduction=reduction, label_smoothing=label_smoothing
    )


def fused(ignored):
    def kernel(logits, target, label_smoothing=0.0, reduction="mean", weight=None):
        given = {"label_smoothing": label_smoothing, "reduction": reduction, "weight": weight}
        return loss(logits + 0, target, **{k: v for k, v in given.items() if k != ignored})

    return kernel


@pytest.mark.parametrize("option", ["label_smoothing", "reduction"])
def test_an_option_that_is_ignored(option):
    case = found_by("options", loss, lambda wrong: fused(wrong and option), LOSS, diagnose=False)
    assert option in case.trigger


def test_an_optional_tensor_is_listed_until_vary_gives_it(compare):
    case = compare(loss, fused("weight"), LOSS).cases[0]
    assert case.verdict == "pass"
    assert "the argument weight" in case.coverage.not_checked
    report = compare(loss, fused("weight"), LOSS, vary={"weight": [randn(32).abs()]}, probes="none")
    assert report.cases[0].trigger == "with weight of shape [32]"
    assert parity.Report.model_validate_json(report.model_dump_json()).verdict == "fail"


def test_a_listed_value_that_the_candidate_refuses_is_no_pass(compare):
    def kernel(logits, target, label_smoothing=0.0):
        assert not label_smoothing
        return loss(logits + 0, target)

    assert compare(loss, kernel, LOSS).verdict == "pass"
    assert (
        compare(loss, kernel, LOSS, vary={"label_smoothing": [0.0, 0.1]}).verdict == "inconclusive"
    )


def test_an_option_that_changes_no_result_is_left_alone():
    def reference(x, inplace=False, p=0.0):
        return F.dropout(x.relu(), p)

    parity.assert_parity(
        reference, lambda x, inplace=False, p=0.0: F.dropout(F.relu(x, inplace), p), randn(4, 8)
    )


QKV = tuple(randn(12, 2, 16, seed=seed).half() for seed in range(3))


def flash(*, floor=-torch.inf, scores_in=torch.float32):
    @torch.no_grad()
    def kernel(q, k, v):
        assert q.dtype == torch.float16
        scores = torch.einsum("qhd,khd->hqk", q.float(), k.float()).to(scores_in).float()
        scores *= q.shape[-1] ** -0.5
        weights = (scores - scores.amax(-1, keepdim=True).clamp(min=floor)).exp()
        total = weights.sum(-1).T[..., None].clamp(min=1e-30)
        return (torch.einsum("hqk,khd->qhd", weights.half().float(), v.float()) / total).half()

    return kernel


def test_a_running_maximum_that_starts_at_a_finite_number():
    found_by(
        "low-scores",
        attend,
        lambda bad: flash(floor=-5e4 if bad else -torch.inf),
        QKV,
        diagnose=False,
    )


def test_a_product_that_overflows_float16_beside_one_large_channel():
    def make(wrong):
        return flash(scores_in=torch.float16 if wrong else torch.float32)

    found_by("outlier-channel", attend, make, QKV, diagnose=False)


def test_independent_faults_are_reported_at_once(compare):
    def kernel(x):
        result = x.relu() if x.shape[-1] % 8 == 0 else x.abs()
        result = result.clamp(max=8)
        x.data.zero_()
        return result.detach()

    case = compare(torch.relu, kernel, randn(4, 16), checks=["forward"]).cases[0]
    assert "overwrites" in case.summary
    assert {"widths", "large-inputs"} <= {p.name for p in case.probes if p.status == "fail"}
    assert sum(note.startswith("It also fails") for note in case.notes) >= 2


def test_an_option_that_changes_only_how_the_candidate_works():
    def make(wrong):
        return lambda x, chunks=1: torch.cat([c.cumsum(0) for c in x.chunk(chunks if wrong else 1)])

    found_by("options", lambda x, chunks=1: x.cumsum(0), make, (randn(8, 4),), diagnose=False)


def test_a_maximum_that_starts_at_zero():
    def make(wrong):
        return lambda x: x.max(-1).values.clamp(min=0 if wrong else -torch.inf)

    options = {"probes": ["one-sign"], "diagnose": False}
    found_by("one-sign", lambda x: x.amax(-1), make, (randn(4, 64),), **options)


def test_a_single_group_of_heads_hides_their_order():
    def reference(q, k):
        return q * k.repeat_interleave(q.shape[1] // k.shape[1], 1)

    def make(wrong):
        return (lambda q, k: q * k.repeat(1, q.shape[1] // k.shape[1], 1)) if wrong else reference

    found_by("lengths", reference, make, (randn(3, 4, 8), randn(3, 1, 8, seed=1)), diagnose=False)


def test_an_index_of_zero_that_is_taken_for_padding():
    def reference(table, slots):
        return torch.stack([table[slot] * (slot >= 0) for slot in slots.tolist()])

    def make(wrong):
        return lambda table, slots: table[slots] * (slots >= int(wrong))[:, None]

    args = randn(40, 8), torch.tensor([17, 3, 30, 9, -1])
    options = {"probes": ["integers"], "diagnose": False}
    assert found_by("integers", reference, make, args, **options).trigger == "when slots holds 0"


def test_a_string_that_the_reference_names_and_a_number_that_was_given():
    def reference(x, gain, kind="none"):
        return F.gelu(x, approximate="tanh" if kind == "fast" else "none") * gain

    def ignoring_kind(wrong):
        return lambda x, gain, kind="none": reference(x, gain, "none" if wrong else kind)

    def ignoring_gain(wrong):
        return lambda x, gain, kind="none": reference(x, 1.0 if wrong else gain, kind)

    for make in (ignoring_kind, ignoring_gain):
        found_by("options", reference, make, (randn(4, 8), 1.0), diagnose=False)


def test_an_optional_tensor_that_was_given_is_left_out():
    def make(wrong):
        return lambda x, gate=None: x * gate if gate is not None else x * (2 if wrong else 1)

    args = randn(4, 8), randn(4, 8, seed=1)
    case = found_by("options", make(False), make, args, diagnose=False)
    assert case.trigger == "with gate=None"


def test_a_softmax_written_by_hand_is_taken_past_the_range_of_exp():
    def make(wrong):
        def normalised(x):
            weights = (x - (0 if wrong else x.amax(-1, keepdim=True).detach())).exp()
            return weights / weights.sum(-1, keepdim=True)

        return normalised

    found_by("exp-range", make(False), make, (randn(4, 8),), probes=["exp-range"], diagnose=False)


def test_a_first_argument_that_is_one_number():
    parity.assert_parity(torch.mul, lambda gain, x: x * gain, (torch.tensor(2.5), randn(4, 8)))
