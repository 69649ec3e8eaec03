"""Finds the weights that a probe may change. If the candidate did not follow such a change, the
two sides would differ through no fault of its own."""

from dataclasses import replace

from parity.comparison.rows import Comparison
from parity.core.errors import SideError
from parity.judge.statistics import measure
from parity.judge.thresholds import STALE_COPY_SHARE
from parity.report.base import Verdict
from parity.sides.request import Request
from parity.sides.spread import is_unchanged
from parity.sides.torch.weights.mapping import is_learnt


def changeable_weights(original: Comparison) -> frozenset[str]:
    reference, candidate = original.reference.runner, original.candidate.runner
    if not (reference.abilities.new_weights and candidate.abilities.new_weights):
        return frozenset()
    names = frozenset(name for name, t in reference.weights.items() if is_learnt(name, t))
    weight_map = candidate.weight_map
    if candidate.abilities.rebuilds:
        return names if weight_map.links or _follows(original, names) else frozenset()
    names &= frozenset(weight_map.by_source)
    # A right gradient proves that the candidate computes with that very tensor.
    proven = {r.name for r in original.rows if r.kind == "param_grad" and r.verdict == Verdict.PASS}
    unmapped = (
        original.candidate.backward and original.candidate.result(True).has_unmapped_gradients
    )
    if weight_map.derived or unmapped:
        return frozenset() if _has_stale_copy(original, names & proven) else names & proven
    return names if proven or _follows(original, names) else frozenset()


def _halved(original: Comparison, names: frozenset[str]) -> Request:
    weights = original.reference.runner.weights
    # Halving would leave a weight of zeros as it is.
    halved = {n: weights[n].detach() / 2 + (0 if weights[n].any() else 0.125) for n in names}
    return replace(original.candidate.request(False), weights=halved)


def _has_stale_copy(original: Comparison, names: frozenset[str]) -> bool:
    """Whether, under no_grad, it computes with tensors that it derived from these earlier."""
    if not names:
        return False
    request, runner = _halved(original, names), original.candidate.runner
    try:
        no_grad, tracked = (runner.run(replace(request, grad=on)).outputs for on in (False, True))
    except SideError:
        return True
    pairs = [measure(t, tracked[name]) for name, t in no_grad.items() if name in tracked]
    return any(each.between.rms > STALE_COPY_SHARE * each.size.rms for each in pairs)


def _follows(original: Comparison, names: frozenset[str]) -> bool:
    """Whether the candidate uses these weights at all, and not a copy that we cannot see."""
    try:
        after = original.candidate.runner.run(_halved(original, names)).outputs
    except SideError:
        return False
    before = original.candidate.result(False).outputs
    return not is_unchanged(original.candidate.runner, original.trial.example, before, after)
