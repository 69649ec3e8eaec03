"""Causes that no change of the reference can imitate. The candidate is run again to show them."""

from dataclasses import replace

from parity.diagnosis.failure import Failure
from parity.judge.dtypes import dtype_name
from parity.judge.statistics import identical
from parity.report.base import Verdict
from parity.sides.example import Example
from parity.sides.inputs import private_inputs
from parity.sides.narrow_floats import decoded
from parity.sides.request import Request
from parity.sides.result import Key
from parity.sides.spread import is_unchanged
from parity.sides.torch.memory_guard import NEW_TENSORS
from parity.sides.torch.observers.narrow_casts import without_narrow_casts
from parity.spec.contract import UPSTREAM

# A gap counts as gone below this share of it, which leaves room for rounding.
_GONE = 1 / 20


def _gives_same(failure: Failure, first: Request, second: Request) -> bool:
    failure.clock.check()
    one, other = (failure.pair.candidate.run(request).tensors for request in (first, second))
    found = [{str(key): t for key, t in each.items() if t is not None} for each in (one, other)]
    return is_unchanged(failure.pair.candidate, failure.trial.example, found[0], found[1])


def _stray_read(failure: Failure) -> str | None:
    request = replace(failure.comparison.candidate.request(failure.grad), guarded=True)
    names = [NEW_TENSORS, *request.example.tensors(), UPSTREAM]
    clean = replace(request, zeroed=names)
    if _gives_same(failure, request, clean) or not _gives_same(failure, clean, clean):
        return None
    for name in names:
        others = [other for other in names if other != name]
        if not _gives_same(failure, clean, replace(request, zeroed=others)):
            if name == NEW_TENSORS:
                return "it uses memory that it allocated and never wrote"
            what = "the upstream gradient" if name == UPSTREAM else name
            return f"it reads memory outside {what}"
    return None


def _layout(failure: Failure) -> str | None:
    trial = failure.trial
    example = trial.example
    strided = [name for name, t in example.tensors().items() if not t.is_contiguous()]
    dense = example.map(lambda _, t: t.detach().contiguous().requires_grad_(t.requires_grad))

    def passes(changed: Example) -> bool:
        failure.clock.check()
        return not failure.pair.compare(replace(trial, example=changed, probe="", label="")).failed

    if strided and passes(dense):
        return f"it does not follow the strides of {' or '.join(strided[:3])}"
    plain = replace(example, upstream_layout="contiguous")
    if example.upstream_layout != plain.upstream_layout and passes(plain):
        return "its backward does not follow the strides of the upstream gradient"
    return None


def state_cause(failure: Failure) -> str | None:
    """The very same call passes if it is made again, or on a new copy of the candidate."""
    comparison, candidate = failure.comparison, failure.pair.candidate
    if not (candidate.implementation.user_code and candidate.abilities.modules):
        return None
    request = comparison.candidate.request(failure.grad)
    expected = failure.results(comparison.reference.result(failure.grad))
    gap = expected.gap(failure.results(comparison.candidate.result(failure.grad)))
    for text, fresh in (
        ("the same call is right when it is made again, so it depends on earlier calls", False),
        ("it keeps state from earlier calls", True),
    ):
        failure.clock.check()
        # Twice, since a gap that comes and goes at random is a race, or stray memory.
        again = (candidate.run(replace(request, fresh=fresh)) for _ in range(2))
        if all(expected.gap(failure.results(each)) < gap * _GONE for each in again):
            return text
    return None


def _never_updated(failure: Failure) -> str | None:
    """Each result that is wrong is still what its argument held."""
    example, runs = failure.trial.example, failure.comparison.candidate
    outputs, inputs = runs.result(failure.grad).outputs, private_inputs(example)[0].tensors()
    names = dict(zip(outputs, runs.runner.contract.outputs or example.results, strict=False))
    wrong = [row.name for row in failure.failed_rows if row.kind == "output"]
    for name in wrong:
        before = [inputs[name]] if name in example.results else inputs.values()
        if name not in names or not any(identical(outputs[name], decoded(t)) for t in before):
            return None
    return f"it never updates {' or '.join(names[name] for name in wrong)}" if wrong else None


def memory_cause(failure: Failure) -> str | None:
    candidate = failure.pair.candidate
    if not (candidate.implementation.user_code and failure.pair.reference.abilities.new_inputs):
        return None
    # A kernel that ignores strides reads stray memory too, so that is asked first.
    return (
        _never_updated(failure)
        or _layout(failure)
        or (_stray_read(failure) if candidate.abilities.modules else None)
    )


def narrow_cast_cause(failure: Failure) -> str | None:
    """For a narrow intermediate that the reference lacks, such as a block's accumulator. It is the
    cause if every failing tensor passes once the candidate keeps it wide."""
    comparison, instance = failure.comparison, failure.candidate
    with without_narrow_casts(failure.pair.dtype) as avoided:
        results = instance.run(comparison.candidate.request(failure.grad))
    if len(avoided) != 1 or not failure.failed_rows:
        return None
    for row in failure.failed_rows:
        key = Key(row.kind, row.name)
        if (values := results.tensors.get(key)) is None or row.worst is None:
            return None
        sample = comparison.sample(key, failure.grad)
        sample = replace(sample, candidate=values.to(sample.candidate))
        if (judged := comparison.judge(sample, failure.grad)) and judged.verdict != Verdict.PASS:
            return None
    return f"it rounds an intermediate to {dtype_name(avoided.pop())}, and passes without that"
