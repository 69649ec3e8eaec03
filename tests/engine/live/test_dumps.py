import os
import pickle
import shutil

import numpy
import pytest
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import parity
from parity.sides import tree

IDS = torch.randint(3, 90, (2, 12), generator=torch.Generator().manual_seed(0))


def llama(seed=0):
    torch.manual_seed(seed)
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(
        vocab_size=90, num_hidden_layers=3, num_attention_heads=4, initializer_range=0.1, **sizes
    )
    model = transformers.LlamaForCausalLM(config).eval()
    for name, weight in model.named_parameters():
        weight.data += 0.2 * torch.randn_like(weight) * ("norm" in name)
    model.set_attn_implementation("eager")
    return model


def spec_model(config, inputs):
    return llama(), (IDS,)


def outputs(plant=None, dtype=torch.float32, args=(IDS,), model=None):
    """Each leaf module's output in a pass with fused attention."""
    model, found = model or llama(), {}
    model.set_attn_implementation("sdpa")
    for weight in model.parameters():
        weight.data = weight.data.to(dtype)
    if plant:
        plant(model)
    for name, module in model.named_modules():
        if not list(module.children()) and "rotary" not in name:
            module.register_forward_hook(
                lambda _, __, out, name=name: found.update({name: tree.tensors([out])["0"].clone()})
            )
    with torch.no_grad():
        model(*args)
    return found


def scrambled(found):
    order = torch.randperm(len(found), generator=torch.Generator().manual_seed(0)).tolist()
    return {f"t{at}": t.flatten(0, 1) for at, t in zip(order, found.values(), strict=True)}


def fused(found):
    for name in [name for name in found if name.endswith(("q_proj", "gate_proj"))]:
        parts = ("q", "k", "v") if "attn" in name else ("gate", "up")
        owner = name.rpartition(".")[0]
        found[f"{owner}.fused"] = torch.cat([found.pop(f"{owner}.{p}_proj") for p in parts], -1)
    found["lm_head"] = nn.functional.pad(found["lm_head"], (0, 38))
    return scrambled(found)


def heads_first(found):
    split = ("q_proj", "k_proj", "v_proj")
    return {
        name: t.unflatten(-1, (-1, 16)).transpose(1, 2) if name.endswith(split) else t
        for name, t in found.items()
    }


def sharded(found):
    split = ("q_proj", "k_proj", "v_proj", "gate_proj", "up_proj", "act_fn")
    logits, shards = nn.functional.pad(found["lm_head"], (0, 6)), {}
    for rank in (0, 1):
        own = {n: t.chunk(2, -1)[rank] if n.endswith(split) else t for n, t in found.items()}
        own = fused(own | {"lm_head": logits.chunk(2, -1)[rank]})
        own = {n: t[:, :48] if t.shape[1] == 48 + 38 else t for n, t in own.items()}
        shards |= {f"rank{rank}/{name}": t for name, t in own.items()}
    return shards


def judged(tmp_path, tensors, args=(IDS,), model=None, **options):
    save_file({n: t.contiguous().clone() for n, t in tensors.items()}, path := tmp_path / "dump")
    return parity.compare(model or llama(), parity.from_dump(path), args, **options).cases[0]


def scale(name, factor):
    return lambda model: model.get_submodule(name).weight.data.mul_(factor)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("layout", [scrambled, fused, heads_first, sharded])
def test_any_layout_is_paired_and_a_fault_in_it_is_placed(tmp_path, layout, dtype):
    case = judged(tmp_path, layout(outputs(dtype=dtype)))
    assert case.verdict == "pass", case.summary
    assert {each.module for each in case.dump.paired} >= outputs().keys()
    assert (case.dump.unpaired, case.coverage.sensitivity) == ([], None)
    name = "model.layers.1.self_attn.k_proj"
    case = judged(tmp_path, layout(outputs(scale(name, 1.05), dtype)), diagnose=False)
    assert (case.verdict, case.diagnosis.module) == ("fail", name), case.summary
    assert [each.module for each in case.dump.paired if each.verdict == "fail"] == [name]


def on(name, attribute, value):
    return lambda model: setattr(model.get_submodule(name), attribute, value)


def transpose(model):
    weight = model.model.layers[1].self_attn.q_proj.weight
    weight.data = weight.data.T.contiguous()


@pytest.mark.parametrize(
    ("plant", "module", "cause"),
    [
        (on("model.norm", "variance_epsilon", 1e-2), "model.norm", "epsilon"),
        (on("model.layers.2.mlp", "act_fn", nn.GELU()), "model.layers.2.mlp.act_fn", "activation"),
        (on("model.layers.0.self_attn", "scaling", 0.2), "model.layers.0.self_attn", "score-scale"),
        (scale("model.embed_tokens", 8), "model.embed_tokens", "output-scale"),
        (
            scale("model.layers.1.self_attn.o_proj", 1.01),
            "model.layers.1.self_attn.o_proj",
            "output-scale",
        ),
        (transpose, "model.layers.1.self_attn.q_proj", None),
        (scale("lm_head", -1), "lm_head", "output-scale"),
        (scale("model.layers.1.mlp.up_proj", torch.nan), "model.layers.1.mlp.up_proj", None),
    ],
)
def test_a_fault_has_its_module_and_cause(tmp_path, plant, module, cause):
    case = judged(tmp_path, scrambled(outputs(plant)))
    assert (case.verdict, case.diagnosis and case.diagnosis.module) == ("fail", module), (
        case.summary
    )
    assert cause in (None, case.diagnosis.cause_kind), case.summary


@pytest.mark.parametrize(
    ("plant", "verdict"), [(None, "pass"), (scale("model.norm", 1.01), "fail")]
)
def test_tokens_without_their_padding(tmp_path, plant, verdict):
    mask = (torch.arange(12) < torch.tensor([[12], [7]])).long()
    packed = {n: t[mask.bool()] for n, t in outputs(plant, args=(IDS, mask)).items()}
    case = judged(tmp_path, packed, (IDS, mask), diagnose=False)
    assert (case.verdict, case.dump.unpaired) == (verdict, []), case.summary


@pytest.mark.parametrize("fault", [None, "model.layers.1.self_attn.v_proj", "model.norm"])
def test_a_tensor_that_only_looks_like_an_output_hides_no_fault(tmp_path, fault):
    found = outputs(fault and scale(fault, 1.05))
    found["model.layers.0.self_attn.q_proj"] *= 0.8  # As if it were dumped with a scale folded in.
    case = judged(tmp_path, found, diagnose=False)
    assert case.verdict == ("fail" if fault else "pass"), case.summary
    assert fault == (case.diagnosis and case.diagnosis.module)
    assert case.dump.unpaired == ["model.layers.0.self_attn.q_proj"]


@pytest.mark.parametrize("added", [True, False])
def test_a_bias_may_be_added_by_a_later_kernel_but_not_left_out(tmp_path, added):
    torch.manual_seed(0)
    model, x = nn.Sequential(nn.Linear(16, 16), nn.LayerNorm(16)), torch.randn(8, 16)
    product = x @ model[0].weight.T
    case = judged(
        tmp_path, {"a": product, "b": model[1](product + added * model[0].bias)}, x, model
    )
    assert case.verdict == ("pass" if added else "fail")
    assert added or (case.diagnosis.module, case.diagnosis.cause_kind) == ("0", "dropped-bias")


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.01, "fail"), (-1, "fail")])
def test_logits_of_the_last_token_only(tmp_path, factor, verdict):
    found = outputs(scale("lm_head", factor))
    case = judged(tmp_path, found | {"lm_head": found["lm_head"][:, -1]}, diagnose=False)
    assert (case.verdict, case.dump.unpaired) == (verdict, [])


@pytest.mark.parametrize(("noise", "verdict"), [(0, "pass"), (0.01, "fail")])
def test_a_sum_over_ranks_in_bfloat16_passes_and_a_small_fault_in_it_fails(
    tmp_path, noise, verdict
):
    def over_ranks(model):
        layer = model.model.layers[1].mlp.down_proj
        weight = layer.weight + noise * layer.weight.std() * torch.randn_like(layer.weight)
        parts = weight.chunk(8, 1)
        layer.forward = lambda x: sum(a @ w.T for a, w in zip(x.chunk(8, -1), parts, strict=True))

    case = judged(tmp_path, outputs(over_ranks, torch.bfloat16), diagnose=False)
    assert case.verdict == verdict, case.summary


def test_a_rank_whose_copy_differs_fails(tmp_path):
    sides = outputs(), outputs(scale("lm_head", 1.01))
    found = {f"rank{rank}/{n}": t for rank, own in enumerate(sides) for n, t in own.items()}
    case = judged(tmp_path, found, diagnose=False)
    assert [row.name for row in case.failures] == ["rank1/lm_head"]


def test_what_the_dump_does_not_cover_is_listed(tmp_path):
    kept = {n: t for n, t in outputs().items() if ".0." in n or n.endswith("1.mlp.down_proj")}
    case = judged(tmp_path, kept | {"stray": torch.randn(5, 5)})
    assert (case.verdict, case.dump.unpaired) == ("pass", ["stray"])
    by_end = {each.judged_at: each.modules for each in case.dump.uncovered}
    assert "model.layers.1.self_attn.k_proj" in by_end["model.layers.1.mlp.down_proj"]
    assert (by_end[None][0], by_end[None][-1]) == ("model.layers.2.input_layernorm", "lm_head")
    assert "not checked: model.layers.2.input_layernorm and what follows" in case.summary


def fine_tuned(model):
    for weight in model.model.layers.parameters():
        weight.data += 0.01 * torch.randn_like(weight)


@pytest.mark.parametrize(
    ("made", "words"),
    [
        ({"args": ((IDS + 1) % 90,)}, "other inputs"),
        ({"args": (IDS.index_fill(1, torch.tensor(5), 1),)}, "other inputs"),
        ({"args": (IDS[:, :11],)}, "other inputs"),
        ({"model": 1}, "weights"),
        ({"plant": fine_tuned}, "other weights"),
    ],
)
def test_a_dump_of_something_else_is_inconclusive(tmp_path, made, words):
    made = made | ({"model": llama(made["model"])} if "model" in made else {})
    case = judged(tmp_path, scrambled(outputs(**made)))
    assert case.verdict == "inconclusive" and words in case.summary, case.summary


def test_tensors_too_wrong_to_be_recognised_are_no_pass(tmp_path):
    found = outputs()
    del found["lm_head"]
    found["model.norm"] = torch.randn_like(found["model.norm"])
    assert judged(tmp_path, found).verdict == "inconclusive"


def as_npy(found, path):
    path.mkdir()
    for name, tensor in found.items():
        numpy.save(path / f"{name}.npy", tensor.float().numpy())


def as_npz(found, path):
    with path.open("wb") as file:
        numpy.savez(file, **{n: t.view(torch.int16).numpy().view("V2") for n, t in found.items()})


def as_sglang(found, path):
    (folder := path / "TP0_PP0_Rank0_pid41").mkdir(parents=True)
    for number, (ids, own) in enumerate(
        [(IDS.flip(0), outputs(args=(IDS.flip(0),))), (IDS, found)]
    ):
        flat = {
            n: [t.flatten(0, 1), None] if "attn" in n else t.flatten(0, 1) for n, t in own.items()
        }
        flat["model.forward_batch_info.input_ids"] = ids.flatten()
        torch.save(flat, folder / f"Pass{number:05}.pt")


def as_archive(found, path):
    as_sglang(found, folder := path.with_name("folder"))
    os.replace(shutil.make_archive(folder, "zip", folder), path)  # noqa: PTH105


@pytest.mark.parametrize("save", [as_npy, as_npz, torch.save, as_sglang, as_archive])
def test_each_format_in_a_spec(tmp_path, save):
    name = "model.layers.2.mlp.down_proj"
    save(outputs(scale(name, 1.05), torch.bfloat16), path := tmp_path / "dump")
    spec = {"model": f"{__file__}:spec_model", "candidate": {"dump": str(path)}, "diagnose": False}
    assert "set dtype" in parity.run(spec).summary
    report = parity.run(spec | {"dtype": "bfloat16"})
    assert (report.diagnosis.module, report.cases[0].dump.unpaired) == (name, [])
    assert parity.Report.model_validate_json(report.model_dump_json()).cases[0].dump.paired


def test_the_dumps_own_tokens_are_compared(tmp_path):
    case = judged(tmp_path, outputs() | {"input_ids": IDS + 1})
    assert case.verdict == "inconclusive" and "input_ids differ" in case.summary


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


@pytest.mark.parametrize(
    "save",
    [
        lambda value, path: torch.save({"a": value}, path),
        lambda value, path: path.write_bytes(pickle.dumps(value)),
        lambda value, path: numpy.save(path, numpy.array([value])),
    ],
)
def test_a_pickle_is_refused_and_not_run(tmp_path, save):
    save(Touches(tmp_path / "ran"), path := tmp_path / "dump.npy")
    with pytest.raises(parity.SpecError, match=r"Cannot read dump\.npy"):
        parity.from_dump(path)
    assert not (tmp_path / "ran").exists()


def test_what_a_dump_cannot_do_is_refused(tmp_path):
    with pytest.raises(parity.SpecError, match="no floating-point tensor"):
        parity.from_dump(tmp_path)
    with pytest.raises(parity.SpecError, match="only a forward pass"):
        judged(tmp_path, outputs(), checks="backward")
    with pytest.raises(parity.SpecError, match="only be the candidate"):
        parity.run({"model": "sdpa", "reference": {"dump": str(tmp_path / "dump")}})


def test_compare_refuses_what_cannot_apply_to_a_dump(tmp_path):
    torch.save({"output": torch.ones(4)}, path := tmp_path / "dump.pt")
    with pytest.raises(parity.SpecError, match="mode: With a dump"):
        parity.compare(torch.nn.ReLU(), parity.from_dump(path), torch.ones(4), mode="train")
