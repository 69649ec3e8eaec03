from pathlib import Path

import pytest

import parity
from parity.spec.paths import local_paths

FILE = Path(__file__).with_name("optimizers.py")
EXAMPLE = Path(__file__).parents[3] / "examples/optimizer/adam.py"


def spec(candidate, reference=None, **more):
    return {
        "model": f"{FILE}:model",
        "checks": ["training"],
        "reference": {"optimizer": {"python": f"{FILE}:{reference}"} if reference else {}},
        "candidate": {"name": "eager", "optimizer": {"python": f"{FILE}:{candidate}"}},
        "diagnose": False,
    } | more


def case_of(*args, **more):
    return parity.run(spec(*args, **more)).cases[0]


def test_a_kernel_with_float32_settings_passes_with_its_state():
    case = case_of("kernel")
    assert case.verdict == "pass", case.summary
    states = {row.name.partition(" of ")[0] for row in case.tensors if row.kind == "state"}
    assert states == {"step", "exp_avg", "exp_avg_sq"}


@pytest.mark.parametrize(
    ("fault", "kind"),
    [
        ("without_decay", "update"),
        ("epsilon_inside_the_root", "update"),
        ("doubled_state", "state"),
    ],
)
def test_a_fault_in_that_kernel_fails(fault, kind):
    assert {row.kind for row in case_of(fault).failures} == {kind}


def test_either_side_may_have_its_own_and_tie_its_tensors_together():
    assert case_of("clipped", "clipped").verdict == "pass"
    assert case_of("clipped_one_by_one", "clipped").verdict == "fail"


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_state_under_other_names_is_paired_by_value(dtype):
    side = {"name": "eager", "optimizer": f"{EXAMPLE}:MyAdamW"}
    (case,) = parity.run(spec("", dtype=dtype) | {"candidate": side}).cases
    assert case.verdict == "pass", case.summary
    assert sum(row.kind == "state" for row in case.tensors) == 12
    assert any(row.name.endswith("in bfloat16") for row in case.tensors) == (dtype == "bfloat16")


def test_a_function_that_returns_no_optimiser_is_an_error():
    assert "returned list, which has no step" in case_of("no_optimizer").summary


def test_the_file_counts_as_code_wherever_it_is_named():
    both = spec("kernel", checks=[{"training": {"python": "both.py:make"}}])
    found = local_paths([parity.Spec(**both)], Path())
    assert {each.field for each in found if each.is_code} == {
        "model.python",
        "candidate.optimizer.python",
        "checks.training.python",
    }
