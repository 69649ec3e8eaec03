"""The check of a dump: a row for each tensor that pairs with one of the reference's."""

import torch
from torch.nn import functional

from parity.checks.outcome import Outcome
from parity.comparison.pair import Pair
from parity.core.errors import SideError
from parity.dumps.reading import one_pass
from parity.dumps.replay import Replay
from parity.dumps.side import DumpRunner, written_in
from parity.dumps.values import Value, upstream
from parity.judge.detail import detail
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.judge.thresholds import OTHER_INPUT_COSINE
from parity.report.base import Verdict
from parity.report.diagnosis import Diagnosis, ModuleError
from parity.report.measurements import Dump, PairedTensor, Stretch
from parity.sides.request import Request
from parity.sides.torch.calls import ROOT

_SAME = "give the inputs and the checkpoint that it was made from"


def check(pair: Pair) -> Outcome:
    assert isinstance(pair.candidate, DumpRunner)
    outcome, real = Outcome(), list(pair.example.real.values())
    ids = [t.cpu() for t in pair.example.tensors().values() if not t.is_floating_point()]
    ids += [t[m.cpu().view(t.shape)] for t in ids for m in real if m.numel() == t.numel()]
    tensors, same_tokens = one_pass(pair.candidate.tensors, ids)
    dtype = written_in(tensors.values())
    if same_tokens is False:
        doubt: str | None = f"it was made from other inputs: its input_ids differ; {_SAME}"
    elif rounding_unit(dtype) > rounding_unit(pair.dtype) and pair.rule.is_automatic:
        doubt = f"its values are {dtype_name(dtype)}, so set dtype to that"
    else:
        replay = pair.found["replay"] = _replay(pair, tensors)
        doubt = _other_origin(pair, replay, known_inputs=bool(same_tokens))
        _describe(replay, outcome, judged=doubt is None)
    if doubt:
        outcome.find("dump", Verdict.INCONCLUSIVE, doubt)
    return outcome


def _replay(pair: Pair, tensors: dict[str, torch.Tensor]) -> Replay:
    side, request = pair.reference, Request(example=pair.example)
    reference = side.instance(fresh=True)

    def replay(dtype: torch.dtype) -> Replay:
        oracle = side.instance(dtype, streamed=True)
        return Replay(tensors, reference, reference, oracle, request, pair.rule, pair.dtype)

    try:
        return replay(torch.float64)
    except SideError:
        if pair.dtype.itemsize > 2:
            raise
        return replay(torch.float32)


def _other_origin(pair: Pair, replay: Replay, *, known_inputs: bool) -> str | None:
    """Why the dump seems not to be of this pass at all, if so."""
    failing, start = replay.failing, replay.values[:1]
    if not start or start[0] not in upstream(replay.rows):
        return (
            "none of its tensors is like one that the reference computes from these inputs, so it "
            f"was made from other inputs or weights; {_SAME}"
        )
    if not failing:
        sizes = {value.shape.numel() for value in replay.unjudged}
        aside = {match.name for match in replay.look_alikes.values()}
        left = [n for n, t in replay.unpaired.items() if t.numel() in sizes and n not in aside]
        # After the first wrong tensor, all may be too wrong to be recognised.
        if left and not any(value.is_result for value in replay.rows):
            return (
                f"nothing in it is like {replay.unjudged[0].title} or what follows, although "
                f"{left[0]} has a fitting size; dump the model's result too"
            )
        return None
    weights = pair.reference.plain.named_parameters(remove_duplicate=False)
    owners = {name.rpartition(".")[0] for name, weight in weights if weight.ndim > 1}
    stretches = replay.stretches
    weighted = [v for v in stretches if any(e.maker in owners for e in (v, *stretches[v]))]
    alone = [v for v in weighted if v.maker in owners and v.sources and not stretches[v]]
    # A fault is in one layer, or in one kind of layer. Another checkpoint differs in most layers.
    for group, share in ((weighted if weighted[:1] == failing[:1] else [], 0.5), (alone, 0.75)):
        if len(group) > 2 and (count := len({*group} & {*failing})) > share * len(group):
            return (
                f"it was made from other weights: {count} of {len(group)} layers with weights "
                f"differ, each on the dump's own inputs; {_SAME} or, if it is quantised, a budget"
            )
    first = failing[0]
    if start[0] in (first, *stretches[first]) and not known_inputs and _is_other(replay, first):
        return f"it was made from other inputs or weights: {first.title} is another; {_SAME}"
    return None


def _is_other(replay: Replay, value: Value) -> bool:
    """Whether a wrong value is the model's input, or has a row unrelated to the reference's."""
    sample = replay.sample(value)
    expected, found = value.real_rows(sample.reference), value.real_rows(sample.candidate)
    cosines = functional.cosine_similarity(expected, found)
    is_given = value.place.call == ROOT and value.place.is_input
    return is_given or bool((cosines < OTHER_INPUT_COSINE).any())


def _modules(values: list[Value]) -> list[str]:
    return list(dict.fromkeys(value.maker for value in values if not value.is_simple))


def _describe(replay: Replay, outcome: Outcome, *, judged: bool) -> None:
    paired = [
        PairedTensor(
            name=row.name,
            module=value.place.call.name,
            is_input=value.place.is_input,
            layout=replay.matches[value].layout,
            verdict=row.verdict if judged else Verdict.INCONCLUSIVE,
            relative=row.relative,
            ratio=row.ratio,
        )
        for value, row in replay.rows.items()
    ]
    stretches = [
        Stretch(modules=names, judged_at=value.place.call.name)
        for value, stretch in replay.stretches.items()
        if (names := _modules(stretch))
    ]
    if names := _modules(replay.unjudged):
        stretches.append(Stretch(modules=names))
        where = names[0] or "the model's own code"
        outcome.leave_out(f"{where} and what follows", "the dump has nothing from there on")
    unpaired = list(replay.unpaired)
    outcome.sections["dump"] = Dump(paired=paired, unpaired=unpaired, uncovered=stretches)
    if not judged:
        return
    outcome.leave_out("logic below rounding", "a dump cannot be run in a wider format")
    if aside := list(replay.look_alikes.items()):
        outcome.notes.append(
            f"{aside[0][1].name} is near {aside[0][0].title}, but what follows was not computed "
            f"from it, so it was left unpaired. Such tensors: {len(aside)}."
        )
    first = next(iter(replay.failing), None)
    # What follows the first wrong tensor may have been paired wrongly.
    for value, row in replay.rows.items():
        picture = detail(replay.sample(value), row) if value is first else None
        outcome.rows.append(row.model_copy(update={"detail": picture}))
        if value is first:
            outcome.sections["diagnosis"] = _diagnosis(replay, first)
            break


def _diagnosis(replay: Replay, first: Value) -> Diagnosis:
    notes = [f"The first wrong tensor is {first.title}."]
    if names := _modules(replay.stretches[first]):
        listed = ", ".join(name or "the model's own code" for name in names[:4])
        notes.append(f"The dump has nothing that is like the values before it, of {listed}.")
    chart = [
        ModuleError(name=value.maker, relative=row.relative, ratio=row.ratio, own_ratio=row.ratio)
        for value, row in replay.rows.items()
    ]
    found = Diagnosis(module=replay.culprit(first), stage="forward", modules=chart, notes=notes)
    if first in replay.without_bias:
        cause = {"module": first.maker, "cause": "it adds no bias", "cause_kind": "dropped-bias"}
        return found.model_copy(update=cause)
    return found
