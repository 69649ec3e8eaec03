"""Known causes: changes of the reference, one of which may turn it into the candidate."""

from parity.core.descriptors import Cause


def _cause(name: str, run: str, summary: str) -> Cause:
    return Cause(
        name=name,
        summary=summary,
        run=f"{__name__}.{run}",
        backward=run.startswith("gradients:"),
        rounding=run.startswith("rounding:"),
    )


# In the order they are tried. Where two describe one change, the first is the more telling.
ENTRIES = (
    _cause("upstream-ignored", "gradients:upstream_ignored", "A loss that takes 1 for granted."),
    _cause("gradient", "gradients:scaled", "A gradient that is detached or scaled."),
    _cause("epsilon", "norms:epsilon", "Another epsilon in a norm."),
    _cause("activation", "activations:other", "Another GELU, or another activation."),
    _cause("score-scale", "attention:scale", "Another factor on attention scores."),
    _cause("padding-ignored", "attention:padding", "Padded keys are attended to."),
    _cause("causal-mask", "attention:causal", "The causal mask absent, shifted or misanchored."),
    _cause("dropped-bias", "weights:bias", "A bias that is not added."),
    _cause("weights", "weights:misplaced", "Weights that are swapped or transposed."),
    _cause("ignored-weight", "weights:ignored", "A norm's weight that is not applied."),
    _cause("mask-value", "attention:mask_value", "A finite value for hidden scores."),
    _cause("window", "attention:window", "A sliding window absent, added or of another width."),
    _cause("soft-cap", "attention:soft_cap", "A cap on scores that is dropped or added."),
    _cause("norm-formula", "norms:formula", "Unbiased variance, or an epsilon outside the root."),
    _cause("output-scale", "weights:factor", "A result that is multiplied by a constant."),
    _cause("narrow-dtype", "rounding:narrower", "An intermediate in a narrower dtype."),
)
