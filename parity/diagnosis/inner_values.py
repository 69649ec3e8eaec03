"""Names a module for a candidate that has other modules than the reference, or none: a graph in
ONNX Runtime, a JAX function, several ranks. All that it computes is judged as a dump."""

from dataclasses import replace

import torch
from torch import Tensor

from parity.diagnosis.failure import Failure
from parity.dumps.pairing import pair_values
from parity.dumps.replay import Replay
from parity.dumps.values import Value, around, trace_values
from parity.judge.rule import LOGIC_LIMIT, Rule
from parity.judge.statistics import measure
from parity.sides.inner_values import inner_values_to
from parity.sides.torch.instance import Instance
from parity.sides.torch.observers.module_log import Place, visit_pass


def inner_values(failure: Failure) -> dict[str, Tensor]:
    candidate, found = failure.pair.candidate, dict[str, Tensor]()
    if candidate.abilities.inner_values:
        request = replace(
            failure.request(failure.reference), dtype=failure.dtype, inner_values=True
        )
        found = candidate.run(request).inner_values
    else:  # A torch module, which may call another runtime.
        with inner_values_to(found):
            failure.run(failure.candidate)
    return {name: tensor.cpu() for name, tensor in found.items()}


def locate_by_values(failure: Failure, values: dict[str, Tensor]) -> tuple[str, str | None] | None:
    """The module, and the candidate's own name for the first wrong value. None if none is found."""
    traced = failure.pair.reference.instance(None, failure.trial.weights, fresh=True)
    request = failure.request(failure.reference)
    if failure.backward:
        return _in_backward(failure, trace_values(traced, request), values)
    dtype = torch.float32 if failure.kind == "logic" else failure.rounding
    replay = Replay(values, traced, failure.reference, failure.oracle, request, Rule(), dtype)
    if not replay.failing:
        return None
    return replay.culprit(first := replay.failing[0]), replay.matches[first].name


def _gradients(failure: Failure, instance: Instance) -> dict[Place, Tensor]:
    found: dict[Place, Tensor] = {}

    def keep(place: Place, maker: str, gradient: Tensor) -> None:
        found[place] = gradient.detach().to("cpu", copy=True)

    visit_pass(instance, failure.request(instance), keep, gradients=True)
    return found


def _in_backward(
    failure: Failure, values: list[Value], tensors: dict[str, Tensor]
) -> tuple[str, str | None] | None:
    """Gradients are paired as values are, but their error includes what they inherit."""
    exact, rounded = _gradients(failure, failure.oracle), _gradients(failure, failure.reference)
    values = [v for v in values if v.place in exact.keys() & rounded.keys()]
    for value in values:
        value.sample = value.rows.sample(exact[value.place].reshape(value.rows.count, -1))
    agrees = {}
    for value, match in pair_values(values, tensors, {}).items():
        both = match.tensor(value), rounded[value.place]
        measured = measure(exact[value.place], *both, keep=value.real())
        limit = failure.precision_limit(measured.size, measured.gaps[1]).rms
        limit = LOGIC_LIMIT * measured.size.rms if failure.kind == "logic" else limit
        agrees[value] = measured.gaps[0].rms <= limit
    rows = failure.failed_rows
    owners = {row.name.rpartition(".")[0] for row in rows if row.kind == "param_grad"}
    given_right = {call.name for value in agrees if agrees[value] for call in value.returned_by}
    if wrong := owners & given_right:
        return around(wrong), None
    # The first wrong gradient of the backward pass was made by whatever read that value.
    for value in reversed(agrees):
        if not agrees[value] and not value.place.is_input:
            readers = [call.name for call in value.given_to]
            return around(readers or [value.maker.rpartition(".")[0]]), None
    return None
