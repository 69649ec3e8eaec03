"""The probe of what still holds its initial value: ones and zeros hide how they are used."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.trial import Change, NotApplicable, Trial
from parity.report.base import Verdict
from parity.report.schema import Finding
from parity.sides.devices import generator
from parity.sides.torch.arguments import is_mask
from parity.sides.torch.submodules import derived_constants
from parity.sides.torch.weights.inference import is_constant
from parity.sides.torch.weights.mapping import is_learnt


def _drawn(name: str, tensor: Tensor, seed: int) -> Tensor:
    source = generator(seed, "moved", name)
    drawn = torch.rand(tensor.shape, generator=source, dtype=torch.float32) - 0.5
    if value := float(tensor.detach().flatten()[0]):
        # The sign is kept, since a variance or a temperature must stay positive.
        return (value * (1 + drawn)).to(tensor)
    # A matrix of zeros is given the usual size for its fan-in.
    fan_in = tensor[0].numel() if tensor.ndim > 1 else 4
    scaled: Tensor = drawn * fan_in**-0.5
    return scaled.to(tensor)


def _is_default(name: str, tensor: Tensor) -> bool:
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.is_floating_point():
        return False
    constant = tensor.numel() > 0 and not is_mask(name, tensor) and is_constant(tensor)
    return constant and float(tensor.detach().flatten()[0]) in (0, 1)


def _buffers(pair: Pair) -> list[str]:
    """Buffers at 0 or 1 that the reference reads, and whose new values reach the candidate."""
    candidate = pair.candidate
    if pair.known_model or not candidate.abilities.new_weights or not pair.changeable:
        return []
    weights = pair.reference.weights
    names = [n for n, t in weights.items() if not is_learnt(n, t) and _is_default(n, t)]
    if not candidate.abilities.rebuilds:
        paired = () if candidate.weight_map.derived else candidate.weight_map.by_source
        names = [name for name in names if name in paired]
    with suppress(NotApplicable):
        return [name for name in names if name in pair.usage.read]
    return []


def moved(pair: Pair) -> dict[str, Tensor]:
    """Replacements for the weights that still hold one value throughout, as initialised."""
    buffers = _buffers(pair)
    return {
        name: _drawn(name, tensor, pair.seed)
        for name, tensor in pair.reference.weights.items()
        if name in buffers or (name in pair.changeable and tensor.numel() and is_constant(tensor))
    }


def _hidden_steps(pair: Pair) -> list[str]:
    """Defaults that make a whole step of the reference do nothing, and of which the candidate
    holds no trace: a norm's scale and statistics, or an adapter's matrix of zeros."""
    candidate, weights = pair.candidate, pair.reference.weights
    if candidate.abilities.rebuilds or not candidate.abilities.parts:
        return []
    constants = candidate.call(derived_constants)
    names = [
        name
        for name, tensor in weights.items()
        if name not in candidate.weight_map.by_source
        and is_learnt(name, tensor)
        and _is_default(name, tensor)
        and (tensor.ndim > 1 or bool(tensor.any()))
        and not any(count % tensor.numel() == 0 for count in constants)
    ]
    return [name for name in names if name in pair.usage.read]


def _ignored(pair: Pair, unmoved: list[str]) -> list[str]:
    """The weights of a candidate that follows none of them, if all are at their defaults. Right
    results from any others would prove that it has a copy."""
    candidate, weights = pair.candidate, pair.reference.weights
    learnt = [name for name, tensor in weights.items() if is_learnt(name, tensor)]
    if unmoved != learnt or pair.original.candidate.backward or not candidate.abilities.new_weights:
        return []
    if candidate.abilities.rebuilds or candidate.weight_map.derived:
        return []
    held = (name for name in learnt if name in candidate.weight_map.by_source)
    return [name for name in held if _is_default(name, weights[name]) and name in pair.usage.read]


def moved_weights(pair: Pair) -> Iterator[Change | Finding | str]:
    weights = moved(pair)
    unmoved = [
        name
        for name, tensor in pair.reference.weights.items()
        if name not in weights and is_learnt(name, tensor) and is_constant(tensor)
    ]
    if hidden := _hidden_steps(pair) if unmoved else []:
        message = (
            f"the reference is still as initialised in {', '.join(hidden[:3])}, which the "
            "candidate does not hold, so a wrong or missing step there would pass; give the "
            "reference trained or random values, and make the candidate from it again"
        )
        yield Finding(check="moved-weights", verdict=Verdict.INCONCLUSIVE, message=message)
    elif ignored := _ignored(pair, unmoved):
        message = (
            f"the candidate holds {', '.join(ignored[:3])} but does not follow a change there, so "
            "it has either a copy or no use for them; to tell which, give the reference other "
            "values than the initial ones"
        )
        yield Finding(check="moved-weights", verdict=Verdict.INCONCLUSIVE, message=message)
    elif unmoved and not pair.original.candidate.backward:
        yield (
            f"{', '.join(unmoved[:3])} still hold their initial constant and could not be paired, "
            "so a candidate that ignores them would pass."
        )
    inputs = [] if pair.known_model else pair.example.tensors().items()
    names = [name for name, tensor in inputs if _is_default(name, tensor)]
    if not (weights or names):
        raise NotApplicable(
            "the candidate's weights cannot be paired with the reference's for certain"
            if unmoved
            else "no weight is still at its initial constant"
        )

    def edit(trial: Trial) -> Trial:
        tensors = trial.example.tensors()
        values = {name: _drawn(name, tensors[name], pair.seed) for name in names}
        example = trial.example.with_values(values) if values else trial.example
        return replace(trial, example=example, weights={**weights, **trial.weights})

    every = [*weights, *names]
    listed = ", ".join(every) if len(every) <= 3 else "the weights that start at 1 or 0"
    yield Change(
        label=f"{len(every)} constant weights moved",
        trigger=f"with other values than the initial ones in {listed}",
        edit=edit,
        aspects=frozenset({"weights"}),
    )
