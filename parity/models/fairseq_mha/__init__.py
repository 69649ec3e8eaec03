"""fairseq's `MultiheadAttention`: time first, with masks in which true means hidden."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from parity.core.descriptors import Family, Implementation
from parity.core.errors import SpecError, shown, unknown_name
from parity.core.settings import (
    AnyCase,
    Count,
    Padding,
    Probability,
    Settings,
    canonical,
    require_divisible,
)

PATTERNS = ("local", "strided")


def _layout(value: Any) -> object:
    if isinstance(value, str):
        if canonical(value) not in PATTERNS:
            raise ValueError(f"{unknown_name('layout', value, PATTERNS)} Or give rows of 0 and 1.")
        return canonical(value)
    rows = value if isinstance(value, list | tuple) else [value]
    if value is not None and not (
        rows
        and all(isinstance(row, list | tuple) and len(row) == len(rows[0]) for row in rows)
        and all(cell in (0, 1) for row in rows for cell in row)
        and all(1 in row for row in rows)
    ):
        raise ValueError(f"Got {shown(value)}. Give equal rows of 0 and 1, with a 1 in each.")
    return value


class Config(Settings):
    embed_dim: Count = 48
    num_heads: Count = 4
    kdim: Count | None = None
    vdim: Count | None = None
    dropout: Probability = 0.0
    bias: bool = True
    add_bias_kv: bool = False
    add_zero_attn: bool = False
    self_attention: bool = False
    encoder_decoder_attention: bool = False
    keep_heads: Count | None = Field(
        default=None, description="Prune to this many heads; `plain` zeroes the others instead."
    )
    layout: Annotated[str | list[list[int]] | None, BeforeValidator(_layout)] = Field(
        default=None,
        description="Which blocks of scores exist: rows of 0 and 1, `local` (the diagonal and its "
        "neighbours) or `strided` (the diagonal and every fourth column).",
    )
    block_size: Count = 16

    @property
    def key_width(self) -> int:
        return self.kdim or self.embed_dim

    @property
    def value_width(self) -> int:
        return self.vdim or self.embed_dim

    def check(self) -> None:
        require_divisible("embed_dim", self.embed_dim, "num_heads", self.num_heads)
        if (self.keep_heads or 0) > self.num_heads:
            raise SpecError.at("keep_heads", f"Got {self.keep_heads} of {self.num_heads} heads.")
        if self.self_attention and self.encoder_decoder_attention:
            raise SpecError.at("self_attention", "Set this or encoder_decoder_attention, not both.")
        if self.self_attention and {self.key_width, self.value_width} != {self.embed_dim}:
            raise SpecError.at("self_attention", "Keys are the queries. Leave kdim and vdim out.")
        if self.encoder_decoder_attention and self.key_width != self.value_width:
            raise SpecError.at(
                "vdim", f"Values come from the keys here. Set it to {self.key_width}."
            )


class Inputs(Settings):
    batch: Count = 3
    seq_len: Count = 24
    key_len: Count | None = Field(default=None, description="Default: seq_len.")
    padding: Padding = "right"
    key_padding_mask: Annotated[Literal["auto", "none", "bool", "uint8", "float"], AnyCase] = Field(
        default="auto",
        description="Its dtype; 1 hides a key. `auto` passes a boolean one if there is padding.",
    )
    attn_mask: Annotated[Literal["none", "float", "bool", "uint8", "bias"], AnyCase] = Field(
        default="none",
        description="A random mask of this dtype (`float` holds 0 and -inf), or a finite `bias`.",
    )
    causal: bool = Field(default=False, description="Make attn_mask causal instead of random.")
    need_weights: bool = Field(default=False, description="Compare the attention weights too.")
    need_head_weights: bool = Field(default=False, description="Compare each head's weights too.")
    static_kv: bool | None = Field(
        default=None,
        description="Decode against keys cached once. Default: with encoder_decoder_attention.",
    )
    reorder: Annotated[Literal["auto", "none", "resize", "shuffle"], AnyCase] = Field(
        default="auto",
        description="How rows move between decoding steps: `resize` also repeats and drops one. "
        "`auto` is `resize` for whatever has reorder_incremental_state.",
    )

    @property
    def keys(self) -> int:
        return self.key_len or self.seq_len

    @model_validator(mode="after")
    def _padding_has_a_mask(self) -> Self:
        asked = "padding" in self.model_fields_set and self.padding != "none"
        if asked and self.key_padding_mask == "none":
            raise SpecError.at("padding", "It needs a key_padding_mask, which is set to none.")
        return self


def elements(config: Config, inputs: Inputs) -> int:
    width = config.embed_dim
    weights = width * (2 * width + config.key_width + config.value_width)
    scores = 2 * config.num_heads * inputs.seq_len * inputs.keys
    return weights + inputs.batch * (4 * width * (inputs.seq_len + inputs.keys) + scores)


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
                build=f"{__name__}.fused:FusedAttention",
            ),
            Implementation(
                name="blocksparse",
                summary="As fused, computing only the blocks of scores that the layout keeps.",
                build=f"{__name__}.fused:BlockSparseAttention",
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
