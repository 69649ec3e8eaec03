"""A model as a grid: each kind of module against its layers, with each module's own error."""

import re
from dataclasses import dataclass, field

from parity.report.schema import CaseReport

from ..wording import severity

STAGES = ("forward", "backward")
_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class OwnError:
    name: str
    #: By stage, its worst error divided by limit on the reference's inputs.
    ratios: dict[str, float] = field(default_factory=dict)
    note: str = ""

    @property
    def is_over(self) -> bool:
        return not self.note and any(severity(ratio) > 1 for ratio in self.ratios.values())

    def add(self, stage: str, ratio: float | None) -> None:
        if ratio is not None:
            self.ratios[stage] = max(self.ratios.get(stage, ratio), ratio, key=severity)


def own_errors(case: CaseReport) -> list[OwnError]:
    """From the verdict's own look at each module and, where that has none, from the diagnosis."""
    found: dict[str, OwnError] = {}
    for result in case.modules:
        each = found.setdefault(result.name, OwnError(result.name, note=result.note))
        each.add("forward", result.forward)
        each.add("backward", result.backward)
    judged = set(found)
    for call in case.diagnosis.modules if case.diagnosis else ():
        if call.name and call.name not in judged and call.own_ratio is not None:
            stage = "backward" if call.stage == "backward" else "forward"
            found.setdefault(call.name, OwnError(call.name)).add(stage, call.own_ratio)
    return list(found.values())


@dataclass(frozen=True)
class Stack:
    """The modules under one list of layers, or those outside any."""

    #: Such as `model.layers`.
    name: str
    layers: list[int]
    #: By kind of module, its number among `ModelMap.modules` in each layer.
    kinds: dict[str, dict[int, int]]


@dataclass(frozen=True)
class ModelMap:
    modules: list[OwnError]
    stacks: list[Stack]
    stages: list[str]


def model_map(case: CaseReport) -> ModelMap | None:
    modules, stacks = own_errors(case), dict[str | None, dict[str, dict[int, int]]]()
    for number, module in enumerate(modules):
        name = module.name
        if index := _LAYER.search(name):
            stack, kind = name[: index.start()].rstrip("."), name[index.end() + 1 :]
            kinds = stacks.setdefault(stack, {})
            kinds.setdefault(kind or "the whole layer", {})[int(index[0])] = number
        else:
            stacks.setdefault(None, {})[name] = {0: number}
    return (
        ModelMap(
            modules=modules,
            stacks=[
                Stack(
                    "outside the layers" if name is None else name or "layers",
                    sorted({layer for cells in kinds.values() for layer in cells}),
                    kinds,
                )
                for name, kinds in sorted(stacks.items(), key=lambda item: item[0] is None)
            ],
            stages=[s for s in STAGES if any(s in module.ratios for module in modules)],
        )
        if modules
        else None
    )
