"""autocast, checkpoint and int8, which keep the model's own layers."""

import pytest

import parity
from parity.core.errors import SpecError
from tests.engine.candidates.specs import subject
from tests.engine.hf.specs import case_of, tiny


def test_autocast_is_held_to_the_reference_in_its_own_dtype():
    case = case_of(subject("stack", {"name": "autocast", "dtype": "fp16"}))
    assert (case.verdict, case.reference.dtype) == ("pass", "float16"), case.summary
    assert not case.coverage.logic  # In float64 nothing is cast.


def test_autocast_does_not_excuse_a_small_fault():
    candidate = {"name": "autocast", "config": {"rms_norm_eps": 2e-6}}
    assert case_of(tiny("llama", candidate=candidate, probes="none")).verdict == "fail"


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpoint_gives_the_same_gradients(reentrant):
    candidate = {"name": "checkpoint", "reentrant": reentrant}
    case = case_of(tiny("t5", candidate=candidate, probes="none"))
    assert case.verdict == "pass", case.summary
    assert case.coverage.compared == case.coverage.total


@pytest.mark.parametrize(("preserve", "verdict"), [(True, "pass"), (False, "fail")])
def test_checkpoint_must_repeat_the_same_dropout(preserve, verdict):
    candidate = {"name": "checkpoint", "modules": ["Block"], "preserve_rng_state": preserve}
    case = case_of(subject("stack", candidate, mode="train", probes="none"))
    assert case.verdict == verdict, case.summary


@pytest.mark.parametrize(
    ("budget", "verdict"),
    [
        ({"min_snr_db": 25, "max_kl": 1e-3, "min_top1": 0.8}, "pass"),
        ({"min_snr_db": 80}, "fail"),
        ({"max_kl": 1e-9}, "fail"),
    ],
)
def test_int8_is_judged_against_its_budget(budget, verdict):
    # With the head left alone, only GPT-2's own kind of linear layer is there to quantise.
    candidate = {"name": "int8", "exclude": ["lm_head"]}
    case = case_of(tiny("gpt2", candidate=candidate, tolerance=budget))
    assert (case.verdict, case.coverage.logic) == (verdict, False), case.summary


def test_int8_needs_no_budget():
    case = case_of(tiny("gpt2", candidate="int8"))
    assert case.verdict == "pass", case.summary
    assert case.coverage.modules


@pytest.mark.parametrize(
    ("candidate", "keys", "message"),
    [
        (
            {"name": "int8", "exclude": ["layer.0.up"]},
            {"tolerance": {"min_snr_db": 20}},
            "Did you mean 'layers.0.up'",
        ),
        ({"name": "checkpoint", "modules": ["Blok"]}, {}, "Did you mean 'Block'"),
        ({"name": "autocast", "dtype": "float32"}, {}, "Write bfloat16 or float16"),
    ],
)
def test_bad_options(candidate, keys, message):
    with pytest.raises(SpecError, match=message):
        parity.run(subject("stack", candidate, **keys))
