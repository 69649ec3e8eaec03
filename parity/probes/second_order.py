"""The probe of second derivatives, which gradient penalties and meta-learning train on."""

from collections.abc import Iterator
from dataclasses import replace

from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.core.errors import SideError, Unsupported


def second_order(pair: Pair) -> Iterator[Trial]:
    if pair.reference.is_streamed:
        raise NotApplicable("a model this large is streamed, which gives first derivatives only")
    named = "second-order" in pair.plan.required_probes
    original = pair.original.candidate
    if not original.backward or not pair.reference.abilities.new_inputs:
        raise NotApplicable("no backward pass is made")
    inputs = [key.name for key in original.result(True).gradients if key.kind == "input_grad"]
    if not inputs:
        raise NotApplicable("no input gets a gradient")
    exact = pair.rule.is_automatic and pair.original.evidence.logic_dtype is not None
    if not named and (pair.costly or not pair.rule.is_automatic):
        raise NotApplicable("name the probe to run it on compiled code or with a stated tolerance")
    if not (exact or named or pair.dtype.itemsize > 2):
        raise NotApplicable("in 16 bits alone they are mostly rounding; name the probe to run it")

    def trial(*names: str) -> Trial:
        return Trial(
            example=replace(pair.example, second_order=names, second_order_required=named),
            label=f"the gradient of {', '.join(names)} differentiated again",
            trigger="in its second derivative",
            precision=not exact,
            finite=not exact,
            no_grad=False,
        )

    try:
        if inputs[1:] and pair.candidate.implementation.user_code:
            pair.candidate.run(replace(original.request(True), example=trial(*inputs).example))
    except SideError as error:
        if isinstance(error.cause, Unsupported):
            raise
        yield from map(trial, inputs)  # It may offer some of them.
    else:
        yield trial(*inputs)
