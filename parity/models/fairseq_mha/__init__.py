"""fairseq's `MultiheadAttention`: time first, with masks in which true means hidden."""

from parity.core.descriptors import Family, Implementation
from parity.models.fairseq_mha.settings import Config, Inputs, elements

ENTRIES = (
    Family(
        name="fairseq-mha",
        summary="fairseq's multi-head attention, with its masks, cache and head pruning.",
        model=f"{__name__}.model:FairseqAttentionModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="plain",
                summary="The formula step by step, with fairseq's names and conventions.",
            ),
            Implementation(
                name="fused",
                summary="Packed projections and one merged mask, on torch's fused kernel.",
                build=f"{__name__}.fused:build",
            ),
            Implementation(
                name="blocksparse",
                summary="As fused, computing only the blocks of scores that the layout keeps.",
                build=f"{__name__}.blocksparse:build",
            ),
            Implementation(
                name="fairseq",
                summary="The real class of fairseq 0.12.2, which delegates to torch where it can.",
                build=f"{__name__}.real:delegated",
            ),
            Implementation(
                name="fairseq-manual",
                summary="The real class of fairseq 0.12.2, forced not to delegate to torch.",
                build=f"{__name__}.real:manual",
            ),
        ),
        weight_sizes=("embed_dim", "kdim", "vdim"),
        reference="plain",
        candidate="fused",
        checks=("forward", "backward", "decode", "memory", "speed"),
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.seq_len": "length"},
    ),
)
