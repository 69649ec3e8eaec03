"""Rows on models of a real size. Each job is a process of its own, and runs once."""

import sys
from pathlib import Path

from benchmarks.speed.work import SCRIPT, measured

SMOL = {
    "model": "hf",
    "pretrained": "HuggingFaceTB/SmolLM2-135M",
    "inputs": {"batch": 2, "seq_len": 64},
}
_KERNELS = Path(__file__).with_name("llama_kernels.py")
_RUN = """
import sys, parity
report = parity.run(sys.argv[1], progress=True)
print(report.verdict, report.diagnosis and report.diagnosis.module or "")
print(report, file=sys.stderr)
"""
_TWENTY = """
import json, sys, psutil, parity, torch, transformers
name = json.load(open(sys.argv[1]))["pretrained"]
load = transformers.AutoModelForCausalLM.from_pretrained
sides = [load(name, attn_implementation=kind, use_cache=False) for kind in ("eager", "sdpa")]
for seed in range(20):
    ids = torch.randint(49152, (1, 50))
    parity.assert_parity(*sides, ids, checks="forward", effort="quick", seed=seed)
    print(psutil.Process().memory_info().rss)
"""


def _job(spec, limit=None):
    within = ["prlimit", f"--data={limit:.0f}"] if limit else []
    return measured([*within, sys.executable, "-c", _RUN], spec)


def llama(layers, width, inner, heads, key_heads, vocabulary, **spec):
    config = {
        "model_type": "llama",
        "num_hidden_layers": layers,
        "hidden_size": width,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": key_heads,
        "vocab_size": vocabulary,
    }
    return {"model": "hf", "config": config, "inputs": {"batch": 1, "seq_len": 16}} | spec


def pretrained(repeats):
    script = measured(SCRIPT, SMOL)
    for effort in ("normal", "quick"):
        ours = _job(SMOL | {"effort": effort})
        figure = (
            f"{ours.output}: {ours.cpu_seconds / script.cpu_seconds:.1f} times the script's CPU "
            f"time ({ours.cpu_seconds:.0f} against {script.cpu_seconds:.0f} s), and "
            f"{ours.memory / script.memory:.2f} times its memory ({ours.memory / 1e9:.1f} GB)"
        )
        yield f"SmolLM2-135M, 2 x 64 tokens, float32, effort {effort}", figure


def depth(repeats):
    """SmolLM2-360M's layers and vocabulary, with which even the shallow model is streamed."""
    width, inner, vocabulary, costs = 960, 2560, 49152, []
    for layers in (3, 30):
        cost = _job(llama(layers, width, inner, 15, 5, vocabulary, inputs=SMOL["inputs"]))
        weights = 4 * width * (2 * vocabulary + layers * (3 * inner + 8 * width // 3))
        costs.append((cost.cpu_seconds, cost.memory - weights))
    (short, little), (long, much) = costs
    figure = (
        f"{long / short:.1f} times the time; {much / little:.2f} times the memory beyond the "
        f"weights ({much / 1e9:.1f} against {little / 1e9:.1f} GB)"
    )
    yield "Thirty layers against three", figure


def many_comparisons(repeats):
    after = [
        int(line) / 1e9 for line in measured([sys.executable, "-c", _TWENTY], SMOL).output.split()
    ]
    figure = f"{after[1]:.2f} GB after the second, and {after[-1]:.2f} after the last"
    yield "Twenty comparisons of SmolLM2-135M in one process", figure


def _sound_and_faulty(title, spec, limit):
    for name in ("faulty", "sound"):
        cost = _job(spec | {"dtype": "bfloat16", "candidate": f"{_KERNELS}:{name}"}, limit)
        figure = (
            f"{cost.output}: {cost.cpu_seconds / 60:.1f} min of CPU, {cost.memory / 1e9:.1f} GB"
        )
        yield f"A seeded {title} Llama, bfloat16, 16 tokens, {name}", figure


def llama_1b(repeats):
    return _sound_and_faulty("1.1B", llama(22, 2048, 5632, 32, 4, 32000), 5e9)


def llama_8b(repeats):
    return _sound_and_faulty("8B", llama(32, 4096, 14336, 32, 8, 128256), 16e9)
