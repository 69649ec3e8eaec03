"""Judges dumps that really come from ONNX Runtime's optimised graph and from Flax.

python -m benchmarks.dumps [onnx] [flax] [fresh] [time]
"""

import copy
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

import numpy
import torch
import transformers
from safetensors.torch import save_file
from torch import nn

import parity

NAME = "sentence-transformers/all-MiniLM-L6-v2"
TEXTS = ["My port is wrong somewhere, and all that I can get out of it is a dump.", "Is it? Where?"]


def bert(texts=TEXTS):
    model = transformers.AutoModel.from_pretrained(NAME, attn_implementation="eager").eval()
    batch = transformers.AutoTokenizer.from_pretrained(NAME)(
        texts, padding=True, return_tensors="pt"
    )
    return model, (batch["input_ids"], batch["attention_mask"])


def _noisy(weight):
    noise = torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
    weight.add_(0.05 * weight.std() * noise)


def _int8(weight):
    step = weight.abs().max() / 127
    weight.copy_((weight / step).trunc() * step)


#: By name, the module that is changed, and how.
FAULTS = {
    "a projection 5% off": ("1.attention.output.dense", lambda m: m.weight.mul_(1.05)),
    "a dropped bias": ("2.output.dense", lambda m: m.bias.zero_()),
    "a transposed weight": ("3.attention.output.dense", lambda m: m.weight.copy_(m.weight.T + 0)),
    "another epsilon": ("0.output.LayerNorm", lambda m: setattr(m, "eps", 1e-2)),
    "a norm's weight ignored": ("4.attention.output.LayerNorm", lambda m: m.weight.fill_(1)),
    "ReLU for GELU": ("2.intermediate", lambda m: setattr(m, "intermediate_act_fn", nn.ReLU())),
    "scores scaled twice": (
        "5.attention.self",
        lambda m: [p.mul_(0.18) for p in m.query.parameters()],
    ),
    "heads of v rotated": (
        "1.attention.self",
        lambda m: [p.copy_(p.roll(32, 0)) for p in m.value.parameters()],
    ),
    "noise in a weight": ("4.intermediate.dense", lambda m: _noisy(m.weight)),
    "a truncated weight": ("5.output.dense", lambda m: _int8(m.weight)),
}


def _swap(first, second):
    for one, other in zip(first.parameters(), second.parameters(), strict=True):
        one.data, other.data = other.data, one.data


def _activation(kind):
    return lambda module: setattr(module, "intermediate_act_fn", kind)


#: Written once the naming of modules had been tuned on those, and before any of these was run.
FRESH = {
    "a bias added twice": ("0.intermediate.dense", lambda m: m.bias.mul_(2)),
    "SiLU for GELU": ("4.intermediate", _activation(nn.SiLU())),
    "keys and values swapped": ("2.attention.self", lambda m: _swap(m.key, m.value)),
    "a norm's bias dropped": ("3.output.LayerNorm", lambda m: m.bias.zero_()),
    "a norm with 1 + weight": ("1.output.LayerNorm", lambda m: m.weight.add_(1)),
    "the last block of inputs lost": ("3.output.dense", lambda m: m.weight[:, -64:].zero_()),
    "one head's output lost": ("0.attention.output.dense", lambda m: m.weight[:, :32].zero_()),
    "keys 20% too large": ("4.attention.self", lambda m: [p.mul_(1.2) for p in m.key.parameters()]),
    "a weight through float8": (
        "5.intermediate.dense",
        lambda m: m.weight.copy_(m.weight.to(torch.float8_e5m2)),
    ),
    "half of the rows halved": ("2.attention.output.dense", lambda m: m.weight[192:].mul_(0.5)),
}
FAULTS = FRESH if "fresh" in sys.argv else FAULTS


def planted(model, fault):
    model = copy.deepcopy(model)
    if fault:
        with torch.no_grad():
            FAULTS[fault][1](model.encoder.layer.get_submodule(FAULTS[fault][0]))
    return model


class _Encoder(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask):
        return self.model(input_ids, attention_mask).last_hidden_state


def onnx_dump(model, args, folder, *, fuse=True):
    """Every value of the graph, after the transformer optimiser and the runtime's own fusions."""
    import onnx
    import onnxruntime
    from onnxruntime.transformers.optimizer import optimize_model

    path, names = str(folder / "model.onnx"), ["input_ids", "attention_mask"]
    axes = {name: {0: "batch", 1: "length"} for name in names}
    torch.onnx.export(
        _Encoder(model).eval(), args, path, input_names=names, dynamic_axes=axes, dynamo=False
    )
    if fuse:
        optimize_model(path, "bert", 12, 384, opt_level=0).save_model_to_file(path)
    settings = onnxruntime.SessionOptions()
    settings.optimized_model_filepath, settings.log_severity_level = f"{path}.optimised", 3
    onnxruntime.InferenceSession(path, settings)
    graph = onnx.load(settings.optimized_model_filepath)
    values = [name for node in graph.graph.node for name in node.output if name]
    for name in set(values) - {output.name for output in graph.graph.output}:
        graph.graph.output.add(name=name)
    session = onnxruntime.InferenceSession(graph.SerializeToString())
    arrays = session.run(values, {name: t.numpy() for name, t in zip(names, args, strict=True)})
    numpy.savez(folder / "dump.npz", *arrays)
    return folder / "dump.npz"


def flax_dump(model, args, folder, dtype="float32"):
    """What Flax's `capture_intermediates` gives, for a port made of Flax's own layers."""
    import flax.linen as linen
    import jax

    from examples.jax.bert import parameters

    class Layer(linen.Module):
        source: nn.Module

        @linen.compact
        def __call__(self, x, visible):
            epsilons = (part.output.LayerNorm.eps for part in (self.source.attention, self.source))
            attended = linen.MultiHeadAttention(12, name="attention")(x, mask=visible)
            x = linen.LayerNorm(next(epsilons), name="attention_norm")(x + attended)
            inner = linen.Dense(1536, name="up")(x)
            kind = type(self.source.intermediate.intermediate_act_fn)
            other = {nn.ReLU: linen.relu, nn.SiLU: linen.silu}.get(kind)
            inner = other(inner) if other else linen.gelu(inner, approximate=False)
            return linen.LayerNorm(next(epsilons), name="norm")(
                x + linen.Dense(384, name="down")(inner)
            )

    params = jax.tree.map(lambda array: jax.numpy.asarray(array, dtype), parameters(model))
    ids, mask = (tensor.numpy() for tensor in args)
    x = params["words"][ids] + params["types"][0] + params["positions"][: ids.shape[1]]
    found = [x := linen.LayerNorm(1e-12).apply({"params": params["norm"]}, x)]
    for source, weights in zip(model.encoder.layer, params["layers"], strict=True):
        x, state = Layer(source).apply(
            {"params": weights}, x, mask[:, None, None] > 0, capture_intermediates=True
        )
        found += jax.tree.leaves(state)
    numpy.savez(folder / "dump.npz", *found)
    return folder / "dump.npz"


def score(title, make):
    model, args = bert()
    exact = 0
    for fault in (None, *FAULTS):
        with tempfile.TemporaryDirectory() as folder:
            dump = parity.from_dump(make(planted(model, fault), args, Path(folder)))
        (case,) = parity.compare(model, dump, args).cases
        found = case.diagnosis
        wanted = fault and f"encoder.layer.{FAULTS[fault][0]}"
        right = bool(found and fault and f"{found.module}.".startswith(f"{wanted}."))
        exact += right
        print(
            f"{fault or 'sound':<24} {case.verdict:<12} {'right' if right else '':<5}",
            f"{found.module}: {found.cause}" if found else case.summary,
            f"({len(case.dump.paired)} paired, {case.coverage.margin or 0:.2g} of the limit)",
            flush=True,
        )
    print(f"{title}: {exact} of {len(FAULTS)} at the planted module, or inside it\n")


def timing():
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    # The first case also pays for parity's imports.
    for length, dtype in product((32, 128, 512), (torch.float32, torch.bfloat16)):
        model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).eval()
        text = (Path(__file__).parents[1] / "docs/verdicts.md").read_text()
        ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt")
        ids, found = ids["input_ids"][:, :length], []
        hooks = [
            module.register_forward_hook(lambda _, __, out, found=found: found.append(out))
            for module in model.modules()
        ]
        with torch.no_grad():
            model(ids)
        for hook in hooks:
            hook.remove()
        tensors = [t[0].clone() for t in found if isinstance(t, torch.Tensor)]
        model.set_attn_implementation("eager")
        with tempfile.TemporaryDirectory() as folder:
            save_file({str(at): t for at, t in enumerate(tensors)}, path := f"{folder}/dump")
            start = time.process_time()
            report = parity.compare(model, parity.from_dump(path), ids)
            seconds = time.process_time() - start
        oracle, passes = model.double(), []
        for _ in range(3):
            start = time.process_time()
            with torch.no_grad():
                oracle(ids)
            passes.append(time.process_time() - start)
        print(
            f"{dtype}, {length} tokens, {len(tensors)} tensors: {report.verdict}",
            f"in {seconds:.1f} s, {seconds / min(passes):.1f} times",
            f"a float64 pass of {min(passes):.2f} s",
            f"({report.cases[0].coverage.margin:.2g} of the limit)",
        )


if __name__ == "__main__":
    if "onnx" in sys.argv:
        score("ONNX Runtime", onnx_dump)
    if "flax" in sys.argv:
        score("Flax in float32", flax_dump)
        score("Flax in bfloat16", lambda *given: flax_dump(*given, "bfloat16"))
    if "time" in sys.argv:
        timing()
