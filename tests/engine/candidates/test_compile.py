import os

import pytest
import torch

import parity
from parity.core.errors import SpecError
from parity.sides.torch.compiler_cache import use_persistent_cache
from tests.engine.candidates.specs import subject
from tests.engine.candidates.subjects import permuted_keys
from tests.engine.hf.specs import case_of

pytestmark = pytest.mark.long


def compiled(backend, **options):
    return {"name": "compile", "backend": backend, **options}


def test_compiled_code_passes_with_its_gradients():
    case = case_of(subject("stack", compiled("aot_eager", fullgraph=True)))
    assert (case.verdict, case.coverage.logic) == ("pass", False), case.summary
    assert "layers.0.up.weight" in {row.name for row in case.tensors}


def test_a_faulty_compiler_fails_however_many_sides_were_compiled_before():
    """torch stops compiling a function, and says nothing, once it has eight graphs for it."""
    spec = subject("relu_layer", compiled("relu_accuracy_error_TESTING_ONLY"), probes="none")
    with torch._dynamo.config.patch(recompile_limit=1):
        report = parity.run({**spec, "matrix": {"dtype": ["float32", "bfloat16"], "seed": [0, 1]}})
    assert [case.verdict for case in report.cases] == ["fail"] * 4


def test_a_compiler_that_is_switched_off_proves_nothing():
    with torch.compiler.set_stance("force_eager"):
        case = case_of(subject("relu_layer", compiled("eager"), probes="none"))
    assert case.verdict == "inconclusive"


def test_inductor_mistaking_a_permutation_for_a_transpose():
    use_persistent_cache()
    module, args = permuted_keys({}, {})
    with torch.no_grad():
        if torch.allclose(torch.compile(module)(*args), module(*args), atol=1e-4):
            pytest.skip("this torch rewrites it correctly")
    case = case_of(subject("permuted_keys", "compile", probes="none"))
    assert [(row.name, row.no_grad) for row in case.tensors if row.verdict == "fail"] == [
        ("output", True)
    ]


def test_the_cache_outlives_a_job_unless_the_user_chose_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PARITY_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "chosen"))
    use_persistent_cache()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "chosen")
    monkeypatch.delenv("TORCHINDUCTOR_CACHE_DIR")
    use_persistent_cache()
    assert os.environ["TORCHINDUCTOR_CACHE_DIR"] == str(tmp_path / "inductor")


@pytest.mark.parametrize(
    ("candidate", "message"),
    [
        (compiled("indutor"), "Did you mean 'inductor'"),
        (compiled("eager", mode="max-autotune"), "Only inductor has modes"),
    ],
)
def test_bad_options(candidate, message):
    with pytest.raises(SpecError, match=message):
        parity.run(subject("relu_layer", candidate))
