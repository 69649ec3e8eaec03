"""The modules that both sides call, each as a pair of its own that is given the same inputs."""

import math
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair, Plan
from parity.comparison.quantised import formats_within
from parity.comparison.rows import Comparison
from parity.judge.dtypes import dtype_name
from parity.judge.thresholds import SAME_ARGUMENT
from parity.report.schema import Gap
from parity.sides.example import Example
from parity.sides.request import ModuleCall, Weights, call_once
from parity.sides.result import held_tensors
from parity.sides.torch.arguments import is_mask
from parity.sides.torch.calls import layer_pattern
from parity.sides.torch.parts import Matching, Parts, SeenCall, part_runner, selected
from parity.sides.torch.submodules import RecordedCall, module_runner, record_calls
from parity.spec.contract import Contract

# Of a module that is called many times, such as a recurrent cell.
_MOST_CALLS = 4


@dataclass(frozen=True)
class ModulePair:
    #: Within the reference of the pair that holds it.
    call: ModuleCall
    pair: Pair
    #: It, and each module in it, has the same code and settings on both sides.
    is_same: bool


def parts_of(pair: Pair, weights: Weights) -> Parts:
    here = pair.reference if pair.candidate.abilities.modules else None
    return pair.candidate.make(Parts, here, weights)


def module_pairs(
    pair: Pair, comparison: Comparison, *, logic: bool, only: Collection[str] | None = None
) -> Iterator[ModulePair | Gap]:
    """The outermost modules that can be compared alone, or `only` some, on the inputs that they get
    in the reference's pass. Without `logic`, the candidate's are never widened. A module
    that holds other code, and cannot be compared alone, gives a gap."""
    instance = pair.reference.instance(None, comparison.trial.weights)
    modules, parts = dict(instance.module.named_modules()), parts_of(pair, comparison.trial.weights)
    names = {n for n in parts.names() if n and n in modules and (only is None or n in only)}
    grad, backward = comparison.candidate.grad, comparison.candidate.backward
    # Gradients show which rows are padding: none reaches them.
    padded = any(not real.all() for real in comparison.trial.example.real.values())
    traced = backward or (padded and pair.reference.abilities.gradients and grad)
    request = replace(comparison.reference.request(grad), backward=traced)
    own_request = replace(comparison.candidate.request(grad), backward=False, weights={})
    contract = pair.candidate.contract
    dtypes = contract.dtypes if logic else [dtype_name(pair.dtype)]
    checks = {name: None for name in ("forward", "backward") if name == "forward" or backward}
    no_grad = not grad or comparison.has_no_grad_path
    while names:
        expected = record_calls(instance, request, {name: modules[name] for name in names})
        found = parts.record(own_request, sorted(names))
        counts = [Counter(name for name, _ in calls) for calls in (expected, found)]
        passed_over = {name for name in counts[0] | counts[1] if counts[0][name] != counts[1][name]}
        for call, recorded in expected.items():
            if call.name in passed_over or call.number >= _MOST_CALLS or call not in found:
                continue
            plain = modules[call.name]
            aligned = _aligned(recorded, found[call], padded, first=call.number == 0)
            if aligned is None or _is_most_of(plain, pair):
                passed_over.add(call.name)
                if aligned is None and not parts.has_same_code(call.name, False):
                    why = "the two sides give it other arguments, or it returns other things"
                    yield Gap(what=f"{layer_pattern(call.name)} alone", why=why)
                continue
            example, matching = aligned
            candidate = pair.candidate.derive(part_runner, parts, call.name, plain=plain)
            own = formats_within(comparison.evidence.quantised, call.name, example)
            contract = Contract(dtypes=dtypes, quantizes=own)
            same_code = parts.has_same_code(call.name)
            yield ModulePair(
                call,
                Pair(
                    reference=module_runner(pair.reference, instance, plain, plain),
                    candidate=replace(candidate, contract=contract),
                    example=example,
                    calls={
                        "reference": call_once,
                        "candidate": partial(Parts.call, parts, call, matching),
                    },
                    rule=pair.rule,
                    plan=Plan(checks=checks, grad=grad, no_grad=no_grad, same_code=same_code),
                ),
                parts.has_same_parts(call.name),
            )
        names = {name for name in names if any(name.startswith(f"{over}.") for over in passed_over)}


def _is_most_of(module: nn.Module, pair: Pair) -> bool:
    """The backbone of a large model would cost as much as the model, and show no more."""
    weights = sum(parameter.numel() for parameter in module.parameters())
    is_leaf = next(module.children(), None) is None
    return pair.reference.is_large and not is_leaf and 2 * weights > pair.reference.weight_count


def _aligned(
    expected: RecordedCall, found: SeenCall, padded: bool, *, first: bool
) -> tuple[Example, Matching] | None:
    """The reference's example, and how to call the candidate on it. None if the two modules are
    given or return other things, or return indices, which only the module around them can judge."""
    inputs = _matching_inputs(expected.arguments, found)
    outputs = _matching_outputs(expected, found)
    held = held_tensors(expected.arguments)
    cached = {n for n, t in found["cached"].items() if n in held and held[n].shape == t.shape}
    # What earlier calls left in a cache has each side's own rounding, unless it can be replaced.
    has_own_past = not first and any(
        t.is_floating_point() and t.numel() for n, t in found["cached"].items() if n not in cached
    )
    if (
        inputs is None
        or has_own_past
        or not outputs
        or not all(t.is_floating_point() for t in expected.outputs.values())
    ):
        return None
    upstream = {name: expected.upstream[name] for name in outputs if name in expected.upstream}
    real = {
        name: t.ne(0).any(-1, keepdim=True) for name, t in upstream.items() if padded and t.any()
    }
    example = replace(
        expected.arguments,
        select=partial(selected, {name: name for name in outputs}),
        upstream=upstream,
        real=real,
    )
    dtypes = {name: tensor.dtype for name, tensor in expected.arguments.tensors().items()}
    arguments = expected.arguments.tensors()
    shapes = {
        name: (expected.outputs[name].shape, found["outputs"][own]) for name, own in outputs.items()
    }
    return example, Matching(
        inputs,
        outputs,
        dtypes,
        reshaped={
            n for n, own in inputs.items() if arguments[own].shape != found["inputs"][n].shape
        },
        shapes={name: wanted for name, (wanted, own) in shapes.items() if wanted != own},
        cached={name for name in cached if _is_near(held[name], found["cached"][name])},
    )


def _matching_inputs(expected: Example, found: SeenCall) -> dict[str, str] | None:
    """For each of the candidate's arguments that is one of the reference's, the name of that one.
    Masks stay each side's own: their forms differ, and a fault in one must show."""
    theirs, matches = expected.tensors(), dict[str, str]()
    for name, tensor in found["inputs"].items():
        if tensor.dtype == torch.bool or (name not in found["data"] and is_mask(name, tensor)):
            continue
        free = [other for other in theirs if other not in matches.values()]
        options = [name] if name in free else free
        if match := next((other for other in options if _is_near(theirs[other], tensor)), None):
            matches[name] = match
    given = {id(theirs[name]) for name in matches.values()}
    complete = all(id(theirs[name]) in given for name in expected.data)
    return matches if complete and matches.keys() >= set(found["data"]) else None


def _same_rows(first: Sequence[int], second: Sequence[int] | None) -> bool:
    """The same shape but for its leading axes, which a serving engine flattens into tokens."""
    return second is not None and (math.prod(first), *first[-1:]) == (
        math.prod(second),
        *second[-1:],
    )


def _is_near(first: Tensor, second: Tensor) -> bool:
    alike = _same_rows(first.shape, second.shape)
    if not alike or first.is_floating_point() != second.is_floating_point():
        return False
    if torch.equal(first, second := second.to(first).reshape(first.shape)):
        return True
    if not first.is_floating_point():  # A router's choices, of which a few may have flipped.
        return float((first != second).float().mean()) < SAME_ARGUMENT
    first, second = (torch.atleast_1d(t).float() for t in (first, second))
    distance = (first - second).norm(dim=-1) / first.norm(dim=-1)
    return bool(distance.flatten()[:4096].nanquantile(0.25) < SAME_ARGUMENT)


def _matching_outputs(expected: RecordedCall, found: SeenCall) -> dict[str, str]:
    """By the reference's name, the candidate's. Outputs that nothing used are left out."""
    matches = {name: name for name in expected.outputs if name in found["outputs"]}
    if not matches and expected.outputs and found["outputs"]:
        matches = {next(iter(expected.outputs)): next(iter(found["outputs"]))}
    return {
        name: other
        for name, other in matches.items()
        if _same_rows(expected.outputs[name].shape, found["outputs"][other])
        and (name in expected.upstream or not expected.upstream)
    }
