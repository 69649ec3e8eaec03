"""A model as a grid: each kind of module against its layers, with each module's own error."""

import re
from dataclasses import dataclass, field

from parity.report.accepted import WHOLE_MODEL
from parity.report.accepting import described
from parity.report.base import Verdict
from parity.report.measurements import Dump
from parity.report.schema import CaseReport, Gap
from parity.spec.contract import is_under

from ..wording import severity

STAGES = ("forward", "backward")
#: For a module with no figure of its own: its symbol, and its words in the key.
MARKS = {
    "accepted": ("≈", "differs, and that is accepted"),
    "later": ("→", "judged at a later module"),
    "unchecked": ("?", "not checked"),
}
_LAYER = re.compile(r"(?<![^.])\d+(?![^.])")


@dataclass
class OwnError:
    name: str
    #: By stage, its worst error divided by limit on the reference's inputs.
    ratios: dict[str, float] = field(default_factory=dict)
    note: str = ""
    #: Whether an error over the limit is no fault, for the reason in `note`.
    excused: bool = False
    #: Why it has no figure of its own. A key of `MARKS`.
    mark: str | None = None

    @property
    def is_over(self) -> bool:
        return not self.excused and any(severity(ratio) > 1 for ratio in self.ratios.values())

    def add(self, stage: str, ratio: float | None) -> None:
        if ratio is not None:
            self.ratios[stage] = max(self.ratios.get(stage, ratio), ratio, key=severity)


def own_errors(case: CaseReport) -> list[OwnError]:
    """From the verdict's own look at each module and, where that has none, from the diagnosis."""
    found: dict[str, OwnError] = {}
    for result in case.modules:
        each = found.setdefault(
            result.name, OwnError(result.name, note=result.note, excused=bool(result.note))
        )
        each.add("forward", result.forward)
        each.add("backward", result.backward)
    judged = set(found)
    for call in case.diagnosis.modules if case.diagnosis else ():
        if call.name and call.name not in judged and call.own_ratio is not None:
            stage = "backward" if call.stage == "backward" else "forward"
            found.setdefault(call.name, OwnError(call.name)).add(stage, call.own_ratio)
    if case.dump:
        _add_dump(found, case.dump)
    _mark_gaps(found, case)
    _mark_accepted(found, case)
    return list(found.values())


def further_gaps(case: CaseReport) -> list[Gap]:
    """Those of which the facts' "Not checked" does not tell it all."""
    return [gap for gap in case.coverage.gaps if gap.probe or gap.cleared_by or gap.leaves_doubt]


def _add_dump(found: dict[str, OwnError], dump: Dump) -> None:
    for tensor in dump.paired:
        # A module's input was made by the module around it.
        name = (
            tensor.module.rpartition(".")[0] if tensor.is_input else tensor.module
        ) or WHOLE_MODEL
        each = found.setdefault(name, OwnError(name))
        if tensor.verdict != Verdict.INCONCLUSIVE:
            each.add("forward", tensor.ratio)
        each.mark = None if each.ratios else "unchecked"
        side = f"the input of {tensor.module or WHOLE_MODEL}" if tensor.is_input else "its output"
        read = f"{side} is {tensor.name} in the dump" + f", {tensor.layout}" * bool(tensor.layout)
        each.note = "; ".join(filter(None, (each.note, read)))
    for stretch in dump.uncovered:
        mark, note = "unchecked", "it is not in the dump, and nothing after it is"
        if stretch.judged_at is not None:
            mark = "later"
            note = f"it is not in the dump; its error counts at {stretch.judged_at or WHOLE_MODEL}"
        for name in stretch.modules:
            found.setdefault(name, OwnError(name, note=note, mark=mark))


def _mark_gaps(found: dict[str, OwnError], case: CaseReport) -> None:
    for gap in case.coverage.gaps:
        name = gap.what.removesuffix(" alone")
        # Others name a kind of module, with `*`, or several in words.
        if name != gap.what and not gap.probe and not {" ", "*"} & set(name):
            each = found.setdefault(name, OwnError(name, note=gap.why, mark="unchecked"))
            if gap.leaves_doubt:
                each.mark = "unchecked"


def _mark_accepted(found: dict[str, OwnError], case: CaseReport) -> None:
    """One side's accepted modules were made like the other's, so their figures say nothing."""
    for entry in (each for each in case.accepted if each.status == "accepted"):
        names = [name for name in entry.difference.modules if name != WHOLE_MODEL]
        note = f"accepted: {described(entry.difference)} Reason: {entry.difference.reason}"
        for name in names:
            found.setdefault(name, OwnError(name))
        for each in found.values():
            if is_under(each.name, names) and not each.is_over:
                each.mark, each.note, each.ratios = "accepted", note, {}
            elif any(is_under(name, [each.name]) for name in names) and not each.note:
                each.note = "apart from the accepted difference inside it"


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
            stages=[s for s in STAGES if any(s in module.ratios for module in modules)]
            or ["forward"],
        )
        if modules
        else None
    )
