"""Probes: changes of weights and inputs under which faults show that tame ones hide."""

from typing import Any

from parity.core.descriptors import Probe


def _probe(name: str, run: str, summary: str, **traits: Any) -> Probe:
    explains = run.startswith(("behaviour:", "history:", "independence:"))
    return Probe(name=name, summary=summary, run=f"{__name__}.{run}", explains=explains, **traits)


_VALUES: dict[str, Any] = {"group": "values", "quick": True}
_SIZES: dict[str, Any] = {"group": "sizes", "quick": True}

# In the order they run: the first to fail is the one reported, so the plainest come first.
ENTRIES = (
    _probe("repeat", "behaviour:repeat", "The same call again gives the same result."),
    _probe("stale-result", "behaviour:stale", "New values in the same tensors give a new result."),
    _probe("vary", "options:vary", "The values that you listed."),
    _probe("fresh-inputs", "values:fresh_inputs", "Other such values.", gross=True, **_VALUES),
    _probe("moved-weights", "defaults:moved_weights", "Whatever is still at 1 or 0.", **_VALUES),
    _probe("zeros", "degenerate:zeros", "Rows and blocks of zeros.", gross=True, **_VALUES),
    _probe("integers", "integers:integers", "Large and degenerate indices and sizes.", **_VALUES),
    _probe("upstream", "memory:upstream", "Strided upstream gradients.", gross=True, **_VALUES),
    _probe("bounds", "memory:bounds", "NaN around and in new memory.", gross=True, **_VALUES),
    _probe("small-outputs", "values:small_outputs", "The gradient of a loss, without the logits'."),
    _probe("small-inputs", "values:small_inputs", "Activations small enough to show an epsilon."),
    _probe("padding", "masks:padding", "No padding, each side, holes, a band, an empty row."),
    _probe("lengths", "sizes.search:lengths", "Each free axis: 1, odd, past a block.", **_SIZES),
    _probe("widths", "sizes.search:widths", "The same for the last axis.", **_SIZES),
    _probe("parameters", "sizes.parameters:parameters", "The same, from a function.", quick=True),
    _probe("options", "options:options", "Other values of options that are at their default."),
    _probe("unread", "unread:unread", "NaN in what the reference never reads.", gross=True),
    _probe("variations", "redrawn:variations", "The model's own other kinds of mask and input."),
    _probe("strided", "memory:strided", "The same values in another memory layout.", gross=True),
    _probe("ties", "degenerate:ties", "Equal values where one is chosen.", gross=True),
    _probe("one-sign", "degenerate:one_sign", "All scores on one side of 0.", gross=True),
    _probe("masked-logits", "degenerate:masked_logits", "-inf before a softmax.", gross=True),
    _probe("sharp-attention", "attention:sharp", "Scores that make attention selective."),
    _probe("large-inputs", "values:large_inputs", "Activations that reach caps and overflow."),
    _probe("branches", "branches:branches", "Both sides of each comparison, clamp and kink."),
    _probe("large-weights", "attention:large_weights", "Activations out of the linear region."),
    _probe("large-mean", "degenerate:large_mean", "A mean far from zero, for a norm or softmax."),
    _probe("half-range", "half_range:half_range", "Activations whose squares sum past 65504."),
    _probe("outlier-channel", "outliers:outlier_channel", "A channel near 1,000.", gross=True),
    _probe("low-scores", "outliers:low_scores", "Scores below any finite floor.", gross=True),
    _probe("extreme-attention", "attention:extreme", "Scores past the range of exp."),
    _probe("exp-range", "exp_range:exp_range", "The same outside attention, as in a loss."),
    _probe("saturated-attention", "attention:saturated", "Scores past a finite mask value."),
    _probe("second-order", "second_order:second_order", "Second derivatives.", gross=True),
    _probe("combinations", "combinations:combinations", "Seeded random mixes of the others."),
    _probe("history", "history:history", "Other calls leave a call's result alone.", quick=True),
    _probe("causality", "independence:causality", "A later position moves no earlier output."),
    _probe("padding-independence", "independence:padding", "Padding moves no real output."),
    _probe("batch-independence", "independence:batch", "Rows of a batch do not mix."),
)
