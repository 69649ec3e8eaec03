"""A recorded reference, in the place of a live one."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch import nn

from parity.comparison.runs import Look, ReferenceRuns
from parity.comparison.trial import Trial
from parity.core.errors import Refusal, SideError, SpecError, shown
from parity.judge.statistics import Gap
from parity.report.schema import Environment
from parity.runners.devices import dtype_name
from parity.runners.example import Example
from parity.runners.recorded.bundle import read_bundle
from parity.runners.result import from_data
from parity.runners.torch.instance import Key, Results
from parity.runners.torch.runner import Side, Weights
from parity.runners.torch.weights.mapping import WeightMap
from parity.spec.cases import Case, changed, expand
from parity.spec.paths import local_paths

#: The keys that a spec takes from its bundle.
INHERITED = ("config", "pretrained", "size", "inputs", "dtype", "mode", "seed")
_NO_NEW_RUNS = "a bundle holds only the runs that were recorded"


@dataclass(kw_only=True)
class RecordedSide(Side):
    def _make(
        self, dtype: torch.dtype | None, device: torch.device, weights: Weights, own: bool
    ) -> tuple[nn.Module, WeightMap]:
        raise Refusal(_NO_NEW_RUNS)


class RecordedRuns(ReferenceRuns):
    def __init__(self, side: Side, trial: Trial, record: Mapping[str, Any]) -> None:
        super().__init__(side, trial, grad=record["grad"], backward=record["backward"])
        self._record = record

    def _run(self, grad: bool, dtype: torch.dtype | None) -> Results:
        found = self._record["results"].get((dtype and dtype_name(dtype), grad))
        if found is None:
            reason = self._record["oracle_refusal"] if dtype else None
            raise SideError("reference", "replay", Refusal(reason or _NO_NEW_RUNS))
        return from_data(found, self.side.device)

    def second_look(self, grad: bool, dtype: torch.dtype | None = None) -> Look:
        errors, unstable = self._record["looks"][dtype and dtype_name(dtype), grad]
        return Look(
            {Key(*key): Gap(*gap) for key, gap in errors.items()},
            {Key(*key): where for key, where in unstable.items()},
        )

    def stored_rounding(
        self, grad: bool, names: tuple[str, ...], dtype: torch.dtype
    ) -> Mapping[Key, Gap]:
        return {}


class Replay:
    def __init__(self, path: str) -> None:
        self._content = read_bundle(path)
        self._name = Path(path).name

    def completed(self, case: Case) -> Case:
        """`case` with the settings that the bundle was recorded under."""
        spec, recorded = case.spec, self._content["spec"]
        if spec.model_name != self._content["model"]:
            raise SpecError.at(
                "model", f"{self._name} records {self._content['model']}. Name that."
            )
        ours = spec.model_dump(mode="json", include=set(INHERITED))
        defaults = type(spec)(model=spec.model).model_dump(mode="json", include=set(INHERITED))
        for key in INHERITED:
            # A checkpoint may lie in another folder here; its weights come from the bundle.
            if ours[key] not in (recorded[key], defaults[key]) and key != "pretrained":
                raise SpecError.at(
                    key,
                    f"Got {shown(ours[key])}, but {self._name} was recorded with "
                    f"{shown(recorded[key])}. Leave the key out, or record again.",
                )
        if "backward" in case.checks and not self._content["trials"][0]["backward"]:
            raise SpecError.at("checks", f"{self._name} holds no gradients. Set checks: [forward].")
        merged = changed(
            spec, {**recorded, "pretrained": spec.pretrained or recorded["pretrained"]}
        )
        # A bundle is data: it must not make us open a path that the spec itself does not name.
        named = local_paths([spec], Path.cwd())
        for path in local_paths([merged], Path.cwd()):
            if path not in named:
                raise SpecError.at(path.field, f"{self._name} needs {path.text!r}. Name it here.")
        (whole,) = expand([merged])
        return replace(whole, index=case.index, group=case.group, parameters=case.parameters)

    def load_into(self, plain: nn.Module) -> None:
        load_parameters(plain, self._content["weights"], "reference.bundle", self._name)

    def side(self, live: Side) -> RecordedSide:
        """The recorded stand-in for `live`."""
        return RecordedSide(
            role=live.role,
            name=f"{self._content['name']} from {self._name}",
            implementation=live.implementation,
            plain=live.plain,
            device=live.device,
            dtype=live.dtype,
            seed=live.seed,
            train=live.train,
            settings={**self._content["settings"], "recorded_on": self._content["device"]},
            environment=Environment.model_validate(self._content["environment"]),
        )

    def runs(self, side: Side, live: Example) -> list[RecordedRuns]:
        """The case as given, then each probe's trials."""
        return [
            RecordedRuns(
                side,
                Trial(
                    example=replace(live, **record["example"], upstream=record["upstream"]),
                    **record["trial"],
                ),
                record,
            )
            for record in self._content["trials"]
        ]


def by_probe(runs: list[RecordedRuns]) -> dict[str, list[Trial]]:
    trials = defaultdict(list)
    for each in runs:
        if each.trial.probe:
            trials[each.trial.probe].append(each.trial)
    return dict(trials)


def load_parameters(module: nn.Module, weights: Weights, field: str, source: str) -> None:
    """Give `module` weights from elsewhere, all of them or none."""
    own = dict(module.named_parameters())
    unequal = own.keys() ^ weights.keys() or {n for n in own if own[n].shape != weights[n].shape}
    if unequal:
        raise SpecError.at(
            field,
            f"The model's parameters differ between here and {source}, in name or shape: "
            f"{', '.join(sorted(unequal)[:5])}. They cannot be given the same weights.",
        )
    for name, parameter in own.items():
        parameter.data = weights[name].to(parameter.dtype)
