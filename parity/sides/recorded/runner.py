"""The runner that replays a recorded reference, and the settings that it was recorded under."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from parity.core.errors import Refusal, SideError, SpecError, shown
from parity.judge.dtypes import dtype_name
from parity.judge.statistics import Distance
from parity.report.schema import Environment
from parity.sides.example import Example
from parity.sides.packing import read_bundle
from parity.sides.request import Request
from parity.sides.result import Key, NoiseEstimate, Result
from parity.sides.runner import Abilities, Runner
from parity.sides.torch.weights.mapping import load_parameters
from parity.spec.cases import Case, expand
from parity.spec.matrix import changed
from parity.spec.paths import local_paths

#: The keys that a spec takes from its bundle.
INHERITED = ("config", "pretrained", "revision", "size", "inputs", "dtype", "mode", "seed")


@dataclass(kw_only=True, eq=False)
class RecordedRunner(Runner):
    #: Each recorded trial's inputs and its entry in the bundle. The original inputs come first.
    trials: list[tuple[Example, Mapping[str, Any]]]

    @property
    def abilities(self) -> Abilities:
        grad = self.trials[0][1]["grad"]
        return Abilities(gradients=grad, float64=True, new_inputs=False, new_weights=False)

    def _run(self, request: Request) -> Result:
        entry = next((entry for example, entry in self.trials if example is request.example), None)
        weights = entry and entry["trial"]["weights"]
        other_weights = (weights or request.weights) and weights is not request.weights
        if entry is None or other_weights or request.seed is not None:
            raise self.cannot("make a run that was not recorded")
        run = request.dtype and dtype_name(request.dtype), request.grad
        if run not in entry["results"]:
            if request.dtype and entry["oracle_refusal"]:
                raise SideError(self.role, "replay", Refusal(entry["oracle_refusal"]))
            raise self.cannot("make a run that was not recorded")
        result = Result.from_data(entry["results"][run], self.device)
        if not request.backward:  # One recorded run may stand for both modes.
            result.tensors = {k: t for k, t in result.tensors.items() if not k.is_gradient}
        errors, unstable = entry["looks"].get(run, ({}, {}))
        result.noise = NoiseEstimate(
            {Key(*key): Distance(*gap) for key, gap in errors.items()},
            {Key(*key): where for key, where in unstable.items()},
        )
        return result


class Recording:
    """An opened bundle."""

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
        stated = spec.model_dump(mode="json", include=set(INHERITED))
        defaults = type(spec)(model=spec.model).model_dump(mode="json", include=set(INHERITED))
        for key in INHERITED:
            # A checkpoint may lie in another folder here; its weights come from the bundle.
            if stated[key] not in (recorded.get(key), defaults[key]) and key != "pretrained":
                raise SpecError.at(
                    key,
                    f"Got {shown(stated[key])}, but {self._name} was recorded with "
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

    def runner(self, live: Runner, example: Example) -> RecordedRunner:
        """The stand-in for `live`, whose plain module gets the recorded weights."""
        content = self._content
        load_parameters(live.plain, content["weights"], "reference.bundle", self._name)
        recorded: dict[str, Any] = {
            "name": f"{content['name']} from {self._name}",
            "settings": {**content["settings"], "recorded_on": content["device"]},
            "environment": Environment.model_validate(content["environment"]),
        }
        trials = [
            (replace(example, **trial["example"], upstream=trial["upstream"]), trial)
            for trial in content["trials"]
        ]
        return RecordedRunner(**live.common_fields() | recorded, trials=trials)
