"""An entry as a case: through a spec for a built-in model, through `compare` for any other."""

import copy
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import parity
from benchmarks.detection.entries import Entry

#: The candidate runs in any dtype; refuses float64; or runs in the job's dtype alone.
CONDITIONS = ("float64", "no-float64", "own-dtype")
_TARGETS = Path(__file__).with_name("targets.py")


class _Refuses:
    """A hook that raises as a kernel does which was never written for these dtypes."""

    def __init__(self, accepted: set[torch.dtype]) -> None:
        self.accepted = accepted

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        for value in (*args, next(module.parameters(), None)):
            floating = isinstance(value, Tensor) and value.is_floating_point()
            if floating and value.dtype not in self.accepted:
                raise RuntimeError(f"this kernel is not implemented for {value.dtype}")


def candidate_of(entry: Entry, dtype: str, condition: str, reference: nn.Module) -> nn.Module:
    candidate = entry.build(reference)
    if condition != "float64":
        accepted = ["float32", dtype] if condition == "no-float64" else [dtype]
        candidate.register_forward_pre_hook(_Refuses({getattr(torch, n) for n in accepted}))
    return candidate


def target_name(entry: Entry, dtype: str, condition: str) -> str:
    return f"{entry.name}__{dtype}__{condition}".replace("/", "__").replace("-", "_")


def spec_of(entry: Entry, dtype: str, seed: int, condition: str = "float64") -> dict[str, Any]:
    family = entry.family
    return {
        "model": family.name,
        "config": {**family.config, **entry.config},
        "inputs": {**family.inputs, **entry.inputs},
        "candidate": {
            "name": entry.name,
            "python": f"{_TARGETS}:{target_name(entry, dtype, condition)}",
        },
        "dtype": dtype,
        "device": "cpu",
        "mode": entry.mode,
        "seed": seed,
        **({"checks": list(entry.checks)} if entry.checks else {}),
    }


def modules_of(
    entry: Entry, dtype: str, seed: int, condition: str = "float64"
) -> tuple[nn.Module, nn.Module, tuple[Any, ...]]:
    """The reference, the candidate and their arguments, for a family that parity does not know."""
    family, wanted = entry.family, getattr(torch, dtype)
    assert family.unknown is not None
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(seed)
        reference, args = family.unknown(
            {**family.config, **entry.config}, {**family.inputs, **entry.inputs}
        )
        reference = reference.to(wanted).train(entry.mode == "train")
        candidate = candidate_of(entry, dtype, condition, copy.deepcopy(reference))
    return reference, candidate, tuple(a.to(wanted) if a.is_floating_point() else a for a in args)


def judge(
    entry: Entry, dtype: str, seed: int, condition: str = "float64", *, diagnose: bool = False
) -> parity.Report:
    """Parity's report on the entry, under default settings."""
    if entry.family.unknown is None:
        return parity.run(spec_of(entry, dtype, seed, condition) | {"diagnose": diagnose})
    reference, candidate, args = modules_of(entry, dtype, seed, condition)
    return parity.compare(
        reference,
        candidate,
        args,
        checks=entry.checks,
        seed=seed,
        mode=entry.mode,
        diagnose=diagnose,
    )
