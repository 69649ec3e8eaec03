"""Known causes: changes of the reference, one of which may turn it into the candidate."""

from parity.core.descriptors import Cause


def _cause(name: str, run: str, summary: str) -> Cause:
    return Cause(
        name=name,
        summary=summary,
        run=f"{__name__}.{run}",
        backward=run.startswith("gradients:"),
        rounding=run.startswith("rounding:"),
        general=run.startswith("mutations:"),
    )


# In the order they are tried. Where two describe one change, the first is the more specific.
ENTRIES = (
    _cause("upstream-ignored", "gradients:upstream_ignored", "A loss that takes 1 for granted."),
    _cause("repeated-indices", "indices:repeated", "A write in the place of a sum."),
    _cause("gradient", "gradients:scaled", "A gradient that is detached or scaled."),
    _cause("zero-fill", "indices:zero_fill", "A mask that is multiplied in."),
    _cause("padded-block", "blocks:padded", "A reduction over a whole block, padding included."),
    _cause("dropped-tail", "blocks:tail", "What does not fill a block is left out."),
    _cause("epsilon", "norms:epsilon", "Another epsilon in a norm."),
    _cause("activation", "activations:other", "Another GELU, or another activation."),
    _cause("score-scale", "attention:scale", "Another factor on attention scores."),
    _cause("padding-ignored", "attention:padding", "Padded keys are attended to."),
    _cause("causal-mask", "attention:causal", "The causal mask absent, shifted or misanchored."),
    _cause("mask-misread", "indices:masks", "A mask that is ignored, or taken for lengths."),
    _cause("integers", "indices:values", "Positions or indices that wrap, or are ignored."),
    _cause("dropped-bias", "weights:bias", "A bias that is not added."),
    _cause("weights", "weights:misplaced", "Weights that are swapped or transposed."),
    _cause("ignored-weight", "weights:ignored", "A norm's weight that is not applied."),
    _cause("initial-value", "weights:initial", "A buffer that is taken to be as initialised."),
    _cause("mask-value", "attention:mask_value", "A finite value for hidden scores."),
    _cause("window", "attention:window", "A sliding window absent, added or of another width."),
    _cause("soft-cap", "attention:soft_cap", "A cap on scores that is dropped or added."),
    _cause("norm-formula", "norms:formula", "Unbiased variance, or an epsilon outside the root."),
    _cause("head-groups", "arrangement:heads", "Query heads paired with other shared heads."),
    _cause("channel-order", "arrangement:channels", "Halves in the place of adjacent pairs."),
    _cause("arguments", "arrangement:arguments", "Two inputs that are swapped."),
    _cause("chunks", "arrangement:chunks", "Chunks that carry nothing over."),
    _cause("output-scale", "weights:factor", "A result that is multiplied by a constant."),
    _cause("narrow-dtype", "rounding:narrower", "An intermediate in a narrower dtype."),
    _cause("option", "mutations:option", "An operator's option that is left at its default."),
    _cause("constant", "mutations:constant", "Another number in a formula."),
    _cause("operation", "mutations:operation", "A step that is left out, or is another one."),
    _cause("off-by-one", "mutations:off_by_one", "< for <=, or a count or diagonal off by one."),
    _cause("axis", "mutations:axis", "A reduction along another axis."),
    _cause("wrong-value", "mutations:wrong_value", "One variable in the place of another."),
    _cause("factor", "mutations:factor", "One step's result multiplied by a constant."),
)
