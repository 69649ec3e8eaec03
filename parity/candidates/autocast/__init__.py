"""Mixed precision: float32 weights under `torch.autocast`."""

from typing import Self

from pydantic import Field, model_validator

from parity.core.descriptors import Implementation
from parity.core.errors import SpecError
from parity.core.settings import Dtype, Settings


class Options(Settings):
    dtype: Dtype = Field(default="bfloat16", description="bfloat16 or float16.")

    @model_validator(mode="after")
    def _sixteen_bits(self) -> Self:
        if self.dtype not in ("bfloat16", "float16"):
            raise SpecError.at("dtype", f"Got {self.dtype}. Write bfloat16 or float16.")
        return self


ENTRIES = (
    Implementation(
        name="autocast",
        summary="Float32 weights under torch.autocast, held to the reference's error in 16 bits.",
        build=f"{__name__}.mixed:build",
        options=Options,
        working_dtype=lambda options: options.dtype,
        evidence="^autocast$",
    ),
)
