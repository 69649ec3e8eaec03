"""Weights quantised to 8 bits by optimum-quanto."""

from pydantic import Field

from parity.core.descriptors import Implementation
from parity.core.settings import Settings


class Options(Settings):
    exclude: list[str] = Field(
        default=[], max_length=100, description="Globs over the names of layers to leave alone."
    )


ENTRIES = (
    Implementation(
        name="int8",
        summary="Linear and convolution weights in int8, with a scale for each output channel.",
        build=f"{__name__}.quantised:build",
        options=Options,
        backward=False,
        float64=False,
    ),
)
