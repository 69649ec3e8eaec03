import runpy
from functools import partial
from pathlib import Path

import pytest
import torch
import transformers

import parity
from benchmarks import dumps

pytestmark = pytest.mark.long

EXAMPLES = Path(__file__).parents[3] / "examples/live"


@pytest.mark.parametrize(
    ("name", "words"),
    [("training", "All 2 cases pass"), ("generation", "PASS"), ("dump", "exact (erf) GELU")],
)
def test_an_example_runs(capsys, name, words):
    runpy.run_path(f"{EXAMPLES}/{name}.py")
    assert words in " ".join(capsys.readouterr().out.split())


@pytest.mark.parametrize(("scale", "verdict"), [(1.0, "pass"), (1.1, "fail")])
def test_scores_rounded_to_bfloat16_pass_against_fused_attention(tmp_path, scale, verdict):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    load = partial(
        transformers.AutoModelForCausalLM.from_pretrained,
        name,
        dtype=torch.bfloat16,
        num_hidden_layers=8,
    )
    tokenizer, port = (
        transformers.AutoTokenizer.from_pretrained(name),
        load(attn_implementation="eager"),
    )
    ids, found = tokenizer("1 2 3 4 5 6 7 8 9 10", return_tensors="pt")["input_ids"], []
    port.model.layers[7].self_attn.scaling *= scale
    for module in port.modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_hook(lambda _, __, out: found.append(out.detach()))
    port(ids)
    torch.save(found, tmp_path / "dump")
    report = parity.compare(load(), parity.from_dump(tmp_path / "dump"), ids, diagnose=False)
    assert report.verdict == verdict, report


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("make", [dumps.onnx_dump, dumps.flax_dump])
@pytest.mark.parametrize("fault", [None, "a projection 5% off"])
def test_a_real_dump_of_a_trained_model(tmp_path, make, fault):
    model, args = dumps.bert()
    dump = parity.from_dump(make(dumps.planted(model, fault), args, tmp_path))
    report = parity.compare(model, dump, args, diagnose=False)
    assert report.verdict == ("fail" if fault else "pass"), report
    assert not fault or report.diagnosis.module == f"encoder.layer.{dumps.FAULTS[fault][0]}"
