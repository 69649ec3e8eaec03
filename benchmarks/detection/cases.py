"""An entry as a case: through a spec for a built-in model, through `compare` for any other."""

import copy
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import parity
from benchmarks.detection.entries import Entry

#: The candidate runs in any dtype; refuses float64; or runs in the job's dtype alone. `crossed`
#: adds a sound rewrite of other modules, and `no-probes` judges the original inputs alone.
CONDITIONS = ("float64", "no-float64", "own-dtype")
VARIED = tuple(f"{base}-{how}" for how in ("crossed", "no-probes") for base in CONDITIONS[::2])
_TARGETS = Path(__file__).with_name("targets.py")


class _Refuses:
    """A hook that raises as a kernel does which was never written for these dtypes."""

    def __init__(self, accepted: set[torch.dtype]) -> None:
        self.accepted = accepted

    def __call__(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        # A module's own dtype is that of its weights: a norm may take a float32 residual.
        for value in list(module.parameters())[:1] or args:
            floating = isinstance(value, Tensor) and value.is_floating_point()
            if floating and value.dtype not in self.accepted:
                raise RuntimeError(f"this kernel is not implemented for {value.dtype}")


def rewrites_beside(entry: Entry) -> list[Entry]:
    """The sound rewrites that leave some layer to change, besides the modules of `entry`."""
    return [
        other
        for other in entry.family.entries
        if entry.at
        and other.at
        and not (other.kind or other.config or other.inputs or other.checks)
        if other.mode == "eval"
        and (("*" in other.at and "*" not in entry.at) or not _overlap(entry.at, other.at))
    ]


def _overlap(first: str, second: str) -> bool:
    """Whether one of these modules can hold the other."""
    return all(
        "*" in pair or pair[0] == pair[1]
        for pair in zip(first.split("."), second.split("."), strict=False)
    )


def candidate_of(entry: Entry, dtype: str, condition: str, reference: nn.Module) -> nn.Module:
    if condition.endswith("crossed"):
        others = rewrites_beside(entry)
        other = others[zlib.crc32(f"{entry.name} {dtype}".encode()) % len(others)]
        other.build(
            reference, [name for name in other.places(reference) if not _overlap(name, entry.at)]
        )
    candidate = entry.build(reference)
    if not condition.startswith("float64"):
        accepted = ["float32", dtype] if condition == "no-float64" else [dtype]
        # On every module, or one could be widened alone.
        for module in candidate.modules():
            module.register_forward_pre_hook(_Refuses({getattr(torch, n) for n in accepted}))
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
    entry: Entry,
    dtype: str,
    seed: int,
    condition: str = "float64",
    *,
    diagnose: bool = False,
    device: str = "cpu",
) -> parity.Report:
    """Parity's report on the entry, under default settings."""
    probes = "none" if condition.endswith("no-probes") else "auto"
    if entry.family.unknown is None:
        spec = spec_of(entry, dtype, seed, condition)
        return parity.run(spec | {"diagnose": diagnose, "probes": probes, "device": device})
    reference, candidate, args = modules_of(entry, dtype, seed, condition)
    return parity.compare(
        reference,
        candidate,
        args,
        checks=entry.checks,
        probes=probes,
        seed=seed,
        mode=entry.mode,
        diagnose=diagnose,
        device=device,
    )
