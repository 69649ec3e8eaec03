"""What a spec may set for each check."""

from typing import Annotated

from pydantic import ByteSize, Field

from parity.core.settings import NonNegative, NotAFlag, Settings
from parity.spec.optimizer import OptimizerSettings


class TrainingSettings(OptimizerSettings):
    steps: Annotated[int, Field(ge=1, le=1000), NotAFlag] = 5


class DecodeSettings(Settings):
    tokens: Annotated[int, Field(ge=2, le=4096), NotAFlag] = Field(
        default=32, description="How many tokens a transformers model generates."
    )


class MemorySettings(Settings):
    budget: ByteSize | None = Field(
        default=None, description="Bytes, or a size such as 200MiB. The candidate must fit."
    )


class SpeedSettings(Settings):
    repeats: Annotated[int, Field(ge=3, le=1000), NotAFlag] = 11
    min_speedup: NonNegative | None = Field(
        default=None, description="Fail if the candidate is clearly less than this much faster."
    )
