"""What a spec may set for each check."""

from typing import Annotated, Literal

from pydantic import ByteSize, Field

from parity.spec.fields import AnyCase, NonNegative, NotAFlag, Settings

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Settings):
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    lr: NonNegative = 1e-3
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative | None = Field(
        default=None, description="Default: torch's, 0.01 for AdamW and 0 for SGD."
    )
    momentum: Decay = 0.0
    implementation: Annotated[Literal["loop", "foreach", "fused"], AnyCase] = "loop"


class TrainingSettings(OptimizerSettings):
    steps: Annotated[int, Field(ge=1, le=1000), NotAFlag] = 5


class MemorySettings(Settings):
    budget: ByteSize | None = Field(
        default=None, description="Bytes, or a size such as 200MiB. The candidate must fit."
    )


class SpeedSettings(Settings):
    repeats: Annotated[int, Field(ge=3, le=1000), NotAFlag] = 11
    min_speedup: NonNegative | None = Field(
        default=None, description="Fail if the candidate is clearly less than this much faster."
    )
