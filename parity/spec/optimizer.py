"""The settings of the training check's optimiser, which a side may override."""

from typing import Annotated, Literal

from pydantic import Field

from parity.core.settings import CODE, AnyCase, NonNegative, PythonTarget, Settings

Decay = Annotated[float, Field(ge=0, lt=1)]


class OptimizerSettings(Settings):
    optimizer: Annotated[Literal["adamw", "sgd"], AnyCase] = "adamw"
    python: PythonTarget | None = Field(
        default=None,
        description="`file.py:function`, in the place of `optimizer`. It takes the parameters, and "
        "those of the other settings that it names, and returns an optimiser.",
        json_schema_extra=CODE,
    )
    lr: NonNegative = 1e-3
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    eps: NonNegative = 1e-8
    weight_decay: NonNegative | None = Field(
        default=None, description="Default: torch's, 0.01 for AdamW and 0 for SGD."
    )
    momentum: Decay = 0.0
    implementation: Annotated[Literal["loop", "foreach", "fused"], AnyCase] = "loop"
