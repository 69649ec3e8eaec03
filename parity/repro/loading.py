"""Reads an unpacked reproduction. Old scripts call this, so its files and names must stay."""

import json
import os
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

from parity.checks.case import check_pair
from parity.comparison.from_spec import pair_of_case
from parity.comparison.pair import Pair
from parity.diagnosis.accepted_cause import with_accepted_causes
from parity.diagnosis.diagnoser import Diagnoser
from parity.report.assembly import assemble, resolved
from parity.report.schema import Report
from parity.sides.environment import describe_environment
from parity.sides.example import Example
from parity.sides.isolation import isolated
from parity.sides.torch.copying import as_module
from parity.spec.cases import Case, expand
from parity.spec.loading import load_specs

SPEC, WEIGHTS, INPUTS, CODE = "spec.json", "weights.safetensors", "inputs.safetensors", "code"
FAILING_INPUTS = "failing-inputs.safetensors"


@dataclass(frozen=True)
class Reproduction:
    """`reference(*args, **kwargs)` and `candidate(*args, **kwargs)` are the two sides' calls."""

    _case: Case
    _pair: Pair
    #: The inputs on which it fails, if a probe makes them from the pair's.
    _failing: Example | None = None

    @property
    def reference(self) -> nn.Module:
        return as_module(self._pair.reference.function())

    @property
    def candidate(self) -> nn.Module:
        return as_module(self._pair.candidate.function())

    @property
    def args(self) -> tuple[Any, ...]:
        return (self._failing or self._pair.example).to(self._pair.reference.device).args

    @property
    def kwargs(self) -> dict[str, Any]:
        return dict((self._failing or self._pair.example).to(self._pair.reference.device).kwargs)

    def check(self, *, explain: bool = True) -> Report:
        """Compare the two sides on the stored weights and inputs."""
        with isolated():
            checked = check_pair(
                self._pair,
                with_accepted_causes,
                name=self._case.name,
                model=self._case.spec.model_name,
            )
            # A smaller case would draw other tensors than the stored ones.
            case = Diagnoser(shrink=False).diagnose(checked) if explain else checked.report
        return assemble(resolved([self._case.spec]), [case], describe_environment())


def load(folder: str | os.PathLike[str]) -> Reproduction:
    """The case in `folder`. This runs the Python code in it, as any spec's is run."""
    home = Path(folder).absolute()
    if (home / CODE).is_dir():
        sys.path.insert(0, str(home / CODE))
    case = expand(load_specs(home / SPEC))[0]
    with isolated():
        pair = pair_of_case(case)
    weights, inputs = (
        load_file(home / name) if (home / name).exists() else {} for name in (WEIGHTS, INPUTS)
    )
    with torch.no_grad():
        for side in (pair.reference, pair.candidate):
            for name in weights.keys() & side.weights.keys():
                side.weights[name].copy_(weights[name])
    example = pair.example.map(
        lambda name, old: inputs[name].requires_grad_(old.requires_grad) if name in inputs else old
    )
    # New runners, since the old ones may have been built on the weights as they were.
    reference, candidate = replace(pair.reference), replace(pair.candidate)
    pair = replace(pair, reference=reference, candidate=candidate, example=example)
    return Reproduction(case, pair, _failing(home / FAILING_INPUTS, example))


def _failing(path: Path, example: Example) -> Example | None:
    if not path.exists():
        return None
    with safe_open(path, "pt") as file:
        layout = json.loads(file.metadata()["layout"])
    tensors = load_file(path)
    for name, strides in layout["strides"].items():
        if 0 not in strides:
            tensor = tensors[name]
            tensors[name] = tensor.new_empty_strided(tensor.shape, strides).copy_(tensor)
    return example.with_values({**tensors, **layout["integers"]})
