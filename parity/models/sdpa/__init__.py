"""`torch.nn.functional.scaled_dot_product_attention` alone, on queries, keys and values."""

import math
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from parity.core.descriptors import Family, Implementation
from parity.core.errors import SpecError
from parity.core.settings import (
    AnyCase,
    Count,
    Index,
    NoSettings,
    NotAFlag,
    Padding,
    Probability,
    Settings,
    require_divisible,
)

# A block of 16 heads' float32 scores is then 1 MiB, which stays in a CPU's second-level cache.
BLOCK = 128


class Inputs(Settings):
    batch: Count = 2
    heads: Count = 4
    leading: Annotated[list[Count], Field(max_length=6)] | None = Field(
        default=None, description="All axes before the position, in place of batch and heads."
    )
    kv_heads: Count | None = Field(default=None, description="Key and value heads, for GQA.")
    seq_len: Count = Field(default=160, description="Queries; the default spans two blocks.")
    key_len: Count | None = Field(default=None, description="Default: seq_len.")
    head_dim: Count = 16
    value_dim: Count | None = Field(default=None, description="Default: head_dim.")
    causal: bool = Field(default=True, description="Anchored top left, as torch's is_causal is.")
    scale: Annotated[float, Field(allow_inf_nan=False), NotAFlag] | None = None
    dropout: Probability = Field(default=0.0, description="Applied under `mode: train`.")
    padding: Padding = "none"
    mask: Annotated[Literal["auto", "bool", "float", "bias"], AnyCase] = Field(
        default="auto",
        description="`auto` passes a boolean mask only if one is needed; `bias` is a float mask "
        "with a finite value for each score.",
    )
    mask_value: float | None = Field(
        default=None, lt=0, description="A float mask's value at masked keys. Default: -inf."
    )
    empty_rows: Index = Field(default=0, description="How many queries have every key masked.")

    @property
    def query_axes(self) -> tuple[int, ...]:
        return (self.batch, self.heads) if self.leading is None else tuple(self.leading)

    @property
    def keys(self) -> int:
        return self.key_len or self.seq_len

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.leading is not None and self.model_fields_set & {"batch", "heads"}:
            raise SpecError.at("leading", "It replaces batch and heads. Give one or the other.")
        if self.kv_heads:
            if len(self.query_axes) < 2:
                raise SpecError.at("kv_heads", "It needs a batch axis and a head axis in leading.")
            require_divisible("heads", self.query_axes[-1], "kv_heads", self.kv_heads)
        if self.mask_value is not None and self.mask == "bool":
            raise SpecError.at("mask_value", "A boolean mask has no value. Set mask to float.")
        if self.empty_rows > self.seq_len:
            raise SpecError.at("empty_rows", f"Got {self.empty_rows} of {self.seq_len} queries.")
        return self


class ChunkedOptions(Settings):
    query_block: Count = BLOCK
    key_block: Count = BLOCK


def elements(config: NoSettings, inputs: Inputs) -> int:
    vectors = 2 * (inputs.seq_len + inputs.keys) * (inputs.value_dim or inputs.head_dim)
    return math.prod(inputs.query_axes) * (vectors + inputs.seq_len * inputs.keys)


ENTRIES = (
    Family(
        name="sdpa",
        summary="Scaled dot-product attention, with no weights.",
        model=f"{__name__}.model:SDPAModel",
        config=NoSettings,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="math",
                summary="torch's plain back end, which builds the whole score matrix.",
            ),
            Implementation(
                name="chunked",
                summary="Online softmax over blocks, which the backward pass recomputes.",
                build=f"{__name__}.chunked:build",
                options=ChunkedOptions,
            ),
            Implementation(
                name="flash",
                summary="torch's flash back end, on CPU or CUDA.",
                build=f"{__name__}.backends:flash",
                evidence="aten::_scaled_dot_product_flash_attention",
            ),
            Implementation(
                name="efficient",
                summary="torch's memory-efficient back end, on CUDA.",
                build=f"{__name__}.backends:efficient",
                float64=False,
                evidence="aten::_scaled_dot_product_efficient_attention",
            ),
            Implementation(
                name="cudnn",
                summary="torch's cuDNN back end, on CUDA.",
                build=f"{__name__}.backends:cudnn",
                float64=False,
                evidence="aten::_scaled_dot_product_cudnn_attention",
            ),
        ),
        reference="math",
        candidate="chunked",
        elements=elements,
        sizes={"inputs.batch": "batch", "inputs.heads": "heads", "inputs.seq_len": "length"},
    ),
)
