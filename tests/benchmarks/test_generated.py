"""A seeded sample of the generated faults, and the rules by which one counts."""

import inspect

import pytest
import torch

from benchmarks.generated.__main__ import SETS
from benchmarks.generated.cases import Overtime, results_of, time_limit
from benchmarks.generated.counting import Subject
from benchmarks.generated.edits import Fault, Source, shuffled

TUNING = {reference.name: reference for reference in SETS["tuning"]}


def fault_of(source: Source, name: str) -> Fault:
    (fault,) = (fault for fault in source.faults() if fault.id.split(":", 2)[2] == name)
    return fault


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        ("silu_backward", "float16"),
        ("smooth_l1_loss", "float32"),
        ("LlamaRMSNorm", "bfloat16"),
        ("dice_loss", "bfloat16"),
    ],
)
def test_sampled_faults_are_caught_and_the_unedited_code_passes(name: str, dtype: str) -> None:
    source = Source(TUNING[name])
    results = results_of(source, shuffled(source.faults(), seed=0), [dtype], 3, {})
    counted = [result for result in results if result.counted]
    assert [result.verdicts["parity"] for result in counted] == ["pass", *["fail"] * 3], counted


def test_an_equivalent_edit_is_not_counted() -> None:
    source = Source(TUNING["smooth_l1_loss"])
    subject = Subject(source, torch.float32)
    # The two branches meet at their boundary, and so do their slopes.
    assert not subject.counts(fault_of(source, "Lt->LtE"))
    assert subject.counts(fault_of(source, "Lt->Gt"))


def test_a_fault_that_the_ordinary_input_hides_is_counted() -> None:
    source = Source(TUNING["LlamaRMSNorm"])
    assert Subject(source, torch.bfloat16).counts(fault_of(source, "Add->left"))


def test_a_backward_fault_changes_only_the_gradient() -> None:
    source = Source(TUNING["hardswish"])
    subject = Subject(source, torch.float32)
    got = subject.run(subject.kernel(fault_of(source, "Add->Sub:backward")), subject.ordinary)
    torch.testing.assert_close(got.outputs, subject.expected.outputs)
    assert not torch.allclose(got.gradients[0], subject.expected.gradients[0])


def test_a_kernel_has_the_references_signature_and_takes_one_dtype() -> None:
    subject = Subject(Source(TUNING["gelu"]), torch.float16)
    assert inspect.signature(subject.kernel(None)) == inspect.signature(subject.real)
    with pytest.raises(TypeError, match="float16"):
        subject.kernel(None)(torch.ones(2))


def test_an_endless_loop_is_stopped() -> None:
    with pytest.raises(Overtime), time_limit(0.05):
        while True:
            pass
