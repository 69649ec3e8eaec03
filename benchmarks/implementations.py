"""Time and memory of our optimised implementations, beside their reference and torch's kernel.

    python benchmarks/implementations.py [--repeats N] [--device cuda] [MODEL ...]

The figures are those of the `speed` and `memory` checks, for a forward and backward pass.
"""

import argparse

import parity

GPT2 = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 8192, "n_positions": 512}
FAIRSEQ = {"embed_dim": 256, "num_heads": 4, "self_attention": True}
# Each is a label and a spec. The last candidate is torch's fused kernel, or rests on it.
WORK = [
    (
        "4 x 512 tokens, width 256",
        {
            "model": "bert-attention",
            "config": {"hidden_size": 256, "num_attention_heads": 4},
            "inputs": {"batch": 4, "seq_len": 512},
            "candidate": ["fused", "sdpa"],
        },
    ),
    (
        "2 x 512 tokens, 2 layers",
        {
            "model": "gpt2-lm",
            "config": GPT2,
            "inputs": {"batch": 2, "seq_len": 512},
            "candidate": [
                "optimized",
                {"name": "optimized", "recompute": True, "loss_slice": 64},
                "sdpa",
            ],
        },
    ),
    (
        "(16, 2048, 64), causal",
        {
            "model": "sdpa",
            "inputs": {"leading": [16], "seq_len": 2048, "head_dim": 64},
            "candidate": ["chunked", "flash"],
        },
    ),
    (
        "4 x 512 tokens, width 256",
        {
            "model": "fairseq-mha",
            "config": FAIRSEQ,
            "inputs": {"batch": 4, "seq_len": 512},
            "candidate": ["fused", "fairseq"],
        },
    ),
    (
        "2 x 1024 tokens, local blocks of 64",
        {
            "model": "fairseq-mha",
            "config": {**FAIRSEQ, "layout": "local", "block_size": 64},
            "inputs": {"batch": 2, "seq_len": 1024},
            "candidate": ["blocksparse", "fused"],
        },
    ),
]


def label(side):
    if isinstance(side, str):
        return side
    return f"{side['name']} ({', '.join(key for key in side if key != 'name')})"


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("models", nargs="*", help="default: all")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()

    print("| Model | Size | Implementation | ms | Speed-up | Peak MiB | Of the reference's |")
    print("|---|---|---|---|---|---|---|")
    for size, spec in WORK:
        if options.models and spec["model"] not in options.models:
            continue
        checks = ["memory", {"speed": {"repeats": options.repeats}}]
        report = parity.run({**spec, "checks": checks, "probes": "none", "device": options.device})
        for side, case in zip(spec["candidate"], report.cases, strict=True):
            if case.speed is None or case.memory is None:
                raise SystemExit(case.summary)
            print(
                f"| {spec['model']} | {size} | {label(side)} "
                f"| {case.speed.candidate.median * 1e3:.0f} | {case.speed.speedup:.2f} "
                f"| {case.memory.candidate.peak / 2**20:.0f} | {case.memory.ratio:.2f} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
