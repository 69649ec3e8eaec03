import runpy
from pathlib import Path

import pytest

import parity
from benchmarks import dumps

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[3] / "examples/live"


@pytest.mark.parametrize(
    ("name", "words"),
    [("training", "All 2 cases pass"), ("generation", "PASS"), ("dump", "exact (erf) GELU")],
)
def test_an_example_runs(capsys, name, words):
    runpy.run_path(EXAMPLES / f"{name}.py")
    assert words in " ".join(capsys.readouterr().out.split())


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [dumps.onnx_dump, dumps.flax_dump])
@pytest.mark.parametrize("fault", [None, "a projection 5% off"])
def test_a_real_dump_of_a_trained_model(tmp_path, make, fault):
    model, args = dumps.bert()
    dump = parity.from_dump(make(dumps.planted(model, fault), args, tmp_path))
    report = parity.compare(model, dump, args, diagnose=False)
    assert report.verdict == ("fail" if fault else "pass"), report
    assert not fault or report.diagnosis.module == f"encoder.layer.{dumps.FAULTS[fault][0]}"
