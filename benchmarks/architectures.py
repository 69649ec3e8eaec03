"""Eager against sdpa, and each model's own cache, over every causal language model in transformers.

    python benchmarks/architectures.py                  # a few probes; resumes where it stopped
    python benchmarks/architectures.py 'qwen*' mamba2   # some model types
    python benchmarks/architectures.py --all-probes --results all-probes.jsonl

Each architecture is built with `size: tiny` in a process of its own, so a crash costs one line.
"""

import argparse
import gc
import json
import multiprocessing
import time
import warnings
from collections import Counter
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import parity
from parity.core.errors import SpecError, describe
from parity.engine import preload

SWEEPS: dict[str, dict[str, Any]] = {
    "float32": {"candidate": "sdpa", "dtype": "float32"},
    "bfloat16": {"candidate": "sdpa", "dtype": "bfloat16"},
    "decode": {"candidate": "eager", "checks": ["decode"]},
}
# With left padding in the case as given, these reach the masks and the scores.
FEW_PROBES = ["sharp-attention"]
VERDICTS = ("pass", "fail", "inconclusive", "error")


def spec_for(model_type: str, sweep: str, all_probes: bool) -> dict[str, Any]:
    return {
        "model": "hf",
        "config": {"model_type": model_type, "task": "causal-lm"},
        "size": "tiny",
        "inputs": {} if all_probes or sweep == "decode" else {"padding": "left"},
        "probes": "auto" if all_probes else FEW_PROBES,
        "diagnose": False,
        **SWEEPS[sweep],
    }


def record(results: Path, model_type: str, sweep: str, verdict: str, **more: object) -> None:
    line = {"model_type": model_type, "sweep": sweep, "verdict": verdict, **more}
    with results.open("a") as file:
        file.write(json.dumps(line) + "\n")


def recorded(results: Path) -> dict[tuple[str, str], dict[str, Any]]:
    lines = map(json.loads, results.read_text().splitlines() if results.exists() else [])
    return {(line["model_type"], line["sweep"]): line for line in lines}


def run_architecture(model_type: str, sweeps: list[str], options: argparse.Namespace) -> None:
    for sweep in sweeps:
        start = time.process_time()
        try:
            report = parity.run(spec_for(model_type, sweep, options.all_probes))
            verdict, summary = str(report.verdict), report.summary
        except SpecError as error:
            verdict, summary = "error", describe(error)
        seconds = round(time.process_time() - start, 1)
        record(options.results, model_type, sweep, verdict, summary=summary, seconds=seconds)


def run_apart(model_type: str, sweeps: list[str], options: argparse.Namespace) -> None:
    process = multiprocessing.get_context("fork").Process(
        target=run_architecture, args=(model_type, sweeps, options)
    )
    process.start()
    process.join(options.timeout)
    reason = "timed out" if process.is_alive() else f"crashed with status {process.exitcode}"
    process.kill()
    process.join()
    done = recorded(options.results)
    for sweep in sweeps:
        if (model_type, sweep) not in done:
            record(options.results, model_type, sweep, "error", summary=reason)


def print_results(lines: list[dict[str, Any]], sweeps: list[str]) -> None:
    for line in lines:
        if line["verdict"] != "pass":
            print("{verdict:12} {model_type:26} {sweep:9} {summary:.220}".format(**line))
    print(f"\ntransformers {transformers.__version__}, torch {torch.__version__}")
    print(f"{'':10}" + "".join(f"{verdict:>14}" for verdict in VERDICTS))
    for sweep in sweeps:
        counts = Counter(line["verdict"] for line in lines if line["sweep"] == sweep)
        print(f"{sweep:10}" + "".join(f"{counts[verdict]:14}" for verdict in VERDICTS))
    print(f"{sum(line.get('seconds', 0) for line in lines):.0f} s of one core")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("patterns", nargs="*", default=["*"], help="model types, as globs")
    parser.add_argument("--sweep", action="append", choices=SWEEPS, help="default: all three")
    parser.add_argument("--all-probes", action="store_true")
    parser.add_argument("--again", action="store_true", help="rerun what has a result")
    parser.add_argument("--results", type=Path, default=Path("build/architectures.jsonl"))
    parser.add_argument("--timeout", type=float, default=600, help="seconds for each type")
    options = parser.parse_args()
    sweeps = options.sweep or list(SWEEPS)
    chosen = [
        name
        for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
        if any(fnmatchcase(name, pattern) for pattern in options.patterns)
    ]
    if not chosen:
        parser.error(f"no causal language model matches {' '.join(options.patterns)}")

    options.results.parent.mkdir(parents=True, exist_ok=True)
    if options.again:
        lines = recorded(options.results)
        kept = [
            v for (name, sweep), v in lines.items() if name not in chosen or sweep not in sweeps
        ]
        options.results.write_text("".join(json.dumps(line) + "\n" for line in kept))
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    torch.set_num_threads(1)
    preload()
    # What torch imports on first use is then imported once, and not in each process.
    parity.run(spec_for("llama", "decode", all_probes=False))
    gc.freeze()
    for name in chosen:
        done = recorded(options.results)
        if missing := [sweep for sweep in sweeps if (name, sweep) not in done]:
            run_apart(name, missing, options)
    done = recorded(options.results)
    print_results([done[name, sweep] for name in chosen for sweep in sweeps], sweeps)


if __name__ == "__main__":
    main()
