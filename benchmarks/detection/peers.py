"""Other tools' rules, on the weights, inputs and upstream gradient that parity's case has.

They get parity's plumbing too: gradients paired across renamed and fused weights, padding left
out, and a true float64 oracle. Only the rule differs, and that they see the case as it was given.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch._dynamo.utils import same

from benchmarks.detection.cases import modules_of, spec_of
from benchmarks.detection.entries import Entry
from parity.comparison.from_modules import pair_of_modules
from parity.comparison.from_spec import pair_of_case
from parity.comparison.pair import Pair
from parity.sides.example import Example, real_part
from parity.sides.isolation import isolated
from parity.sides.request import Request
from parity.sides.result import Result
from parity.spec.cases import expand
from parity.spec.loading import load_specs
from parity.spec.schema import Spec


@dataclass(frozen=True)
class Tensors:
    """One output or gradient. `dtype` is the job's, which a float32 loss does not have."""

    candidate: Tensor
    reference: Tensor
    oracle: Tensor
    dtype: torch.dtype
    is_gradient: bool = False
    batch_axis: int = 0


def assert_close(t: Tensors) -> bool:
    try:
        torch.testing.assert_close(t.candidate.to(t.dtype), t.reference.to(t.dtype))
    except AssertionError:
        return False
    return True


def dynamo_same(t: Tensors) -> bool:
    return bool(same(t.reference, t.candidate, t.oracle, log_error=lambda *message: None))


def flash_attention(t: Tensors) -> bool:
    """The largest error is at most twice the reference's, or three times for a gradient."""
    ours, theirs = ((side.double() - t.oracle).abs().max() for side in (t.reference, t.candidate))
    # The larger of the absolute allowances in its tests for versions 2 and 3.
    rounded = t.oracle.to(t.dtype)
    allowance = max(1e-5, 2 * float((rounded + 0.3 - 0.3 - rounded).abs().max()))
    return bool(theirs <= (3 if t.is_gradient else 2) * ours + allowance)


def transformers(t: Tensors) -> bool:
    """Four rows in five are close, by the tolerances of test_eager_matches_sdpa_inference."""
    atol, rtol = {torch.float32: (1e-6, 1e-4), torch.float16: (5e-3, 5e-3)}.get(
        t.dtype, (1e-2, 1e-2)
    )
    ours, theirs = (torch.atleast_1d(side.double()) for side in (t.reference, t.candidate))
    if t.dtype == torch.bfloat16:
        atol = max(atol, 0.03 * max(float(ours.abs().max()), float(theirs.abs().max())))
    close = torch.isclose(theirs, ours, atol=atol, rtol=rtol).movedim(t.batch_axis, 0)
    return bool(close.reshape(len(close), -1).all(1).double().mean() >= 0.8)


def kernelbench(t: Tensors) -> bool:
    tolerance = 1e-4 if t.dtype == torch.float32 else 1e-2
    return torch.allclose(t.reference.double(), t.candidate.double(), tolerance, tolerance)


RULES: dict[str, Callable[[Tensors], bool]] = {
    "`torch.testing.assert_close`": assert_close,
    "`torch._dynamo.utils.same`": dynamo_same,
    "FlashAttention's rule (re-created)": flash_attention,
    "transformers' rule (re-created)": transformers,
    "KernelBench's rule (re-created)": kernelbench,
}


def verdicts(entry: Entry, dtype: str, seed: int) -> dict[str, str]:
    """Each rule's verdict on outputs and gradients, and on outputs alone."""
    # These rules have nothing to say of dropout, so they get the mode that suits them: one seed
    # for both sides of a fault, and eval mode for a sound rewrite, whose masks may differ.
    entry = entry if entry.kind else replace(entry, mode="eval")
    with isolated():
        tensors = list(_tensors(_pair(entry, dtype, seed)))
    found = {}
    for name, rule in RULES.items():
        failed = [each for each in tensors if not rule(each)]
        found[name] = "fail" if failed else "pass"
        found[f"{name}, outputs only"] = "pass" if all(t.is_gradient for t in failed) else "fail"
    return found


def _pair(entry: Entry, dtype: str, seed: int) -> Pair:
    if entry.family.unknown is None:
        (case,) = expand(load_specs(spec_of(entry, dtype, seed)))
        return pair_of_case(case)
    checks = list(entry.checks) if entry.checks else None
    spec = Spec.model_validate(
        {"model": "compare", "seed": seed, "mode": entry.mode, "checks": checks}
    )
    return pair_of_modules(*modules_of(entry, dtype, seed), {}, spec)


def _tensors(pair: Pair) -> Iterator[Tensors]:
    """From a pass under no_grad, one with gradients, and cached steps if the case has those."""
    sides = (
        pair.candidate.instance(),
        pair.reference.instance(),
        pair.reference.instance(torch.float64),
    )
    for grad in {False, pair.plan.grad and "backward" in pair.plan.checks}:
        runs = [side.run(Request(example=pair.example, grad=grad, backward=grad)) for side in sides]
        yield from _lined_up(runs, pair.example, pair.dtype)
    if "decode" in pair.plan.checks and (model := pair.model):
        example = model.decoding(pair.example)
        steps = [model.case.inputs.seq_len - 5, 3, 1, 1]
        cached = sides[0].run(
            Request(example=example, call=lambda module, ready: model.decode(module, ready, steps))
        )
        yield from _lined_up(
            [cached, *(s.run(Request(example=example)) for s in sides[1:])], example, pair.dtype
        )


def _lined_up(runs: list[Result], example: Example, dtype: torch.dtype) -> Iterator[Tensors]:
    for key, reference in runs[1].tensors.items():
        unpaired = runs[0].has_unmapped_gradients and runs[0].tensors.get(key) is None
        if reference is None or key not in runs[0].tensors or unpaired:
            continue
        # A missing gradient counts as zero.
        values = [torch.zeros_like(reference) if (t := r.tensors[key]) is None else t for r in runs]
        if key.kind == "output" and (real := real_part(example, key.name, reference)) is not None:
            values = [each.where(real, 0) for each in values]
        axes = example.axes.get(key.name, ())
        batch_axis = axes.index("batch") if "batch" in axes else 0
        yield Tensors(*values, dtype, key.is_gradient, batch_axis)
