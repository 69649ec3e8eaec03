"""Activation checkpointing: layers are run again in the backward pass."""

from pydantic import Field

from parity.core.descriptors import Implementation
from parity.core.settings import Settings


class Options(Settings):
    modules: list[str] = Field(
        default=[],
        max_length=100,
        description="Globs over module names or class names. Default: the model's stacked layers.",
    )
    reentrant: bool = Field(default=False, description="torch's older variant, `use_reentrant`.")
    preserve_rng_state: bool = Field(default=True, description="Repeat the same dropout.")


ENTRIES = (
    Implementation(
        name="checkpoint",
        summary="The model with each layer under torch.utils.checkpoint.",
        build=f"{__name__}.recomputed:build",
        options=Options,
        evidence="^checkpoint$",
    ),
)
