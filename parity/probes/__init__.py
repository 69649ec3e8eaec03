"""Probes: changes of weights and inputs under which faults show that tame ones hide."""

from parity.core.descriptors import Probe


def _probe(name: str, run: str, summary: str, *, gross: bool = False) -> Probe:
    explains = run.startswith(("behaviour:", "independence:"))
    return Probe(
        name=name, summary=summary, run=f"{__name__}.{run}", explains=explains, gross=gross
    )


# In the order they run: the first to fail is the one reported, so the plainest come first.
ENTRIES = (
    _probe("repeat", "behaviour:repeat", "The same call again gives the same result."),
    _probe("stale-result", "behaviour:stale", "New values in the same tensors give a new result."),
    _probe("fresh-inputs", "values:fresh_inputs", "Other values of the same kind.", gross=True),
    _probe("small-outputs", "values:small_outputs", "The gradient of a loss, without the logits'."),
    _probe("moved-weights", "values:moved_weights", "Norm weights and biases off 1 and 0."),
    _probe("small-inputs", "values:small_inputs", "Activations small enough to show an epsilon."),
    _probe("padding", "shapes:padding", "No padding, each side, and holes."),
    _probe("lengths", "shapes:lengths", "Length 1, and one past a block boundary."),
    _probe(
        "widths", "shapes:widths", "A width that fills no block, for a function without weights."
    ),
    _probe("variations", "shapes:variations", "The model's own other kinds of mask and input."),
    _probe("strided", "shapes:strided", "The same values in another memory layout.", gross=True),
    _probe("sharp-attention", "attention:sharp", "Scores that make attention selective."),
    _probe("large-inputs", "values:large_inputs", "Activations that reach caps and overflow."),
    _probe("large-weights", "attention:large_weights", "Activations out of the linear region."),
    _probe("half-range", "half_range:half_range", "Activations whose squares sum past 65504."),
    _probe("extreme-attention", "attention:extreme", "Scores past the range of exp."),
    _probe("exp-range", "exp_range:exp_range", "The same outside attention, as in a loss."),
    _probe("saturated-attention", "attention:saturated", "Scores past a finite mask value."),
    _probe("causality", "independence:causality", "A later position moves no earlier output."),
    _probe("padding-independence", "independence:padding", "Padding moves no real output."),
    _probe("batch-independence", "independence:batch", "Rows of a batch do not mix."),
)
