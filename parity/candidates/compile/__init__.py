"""The model under `torch.compile`."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from parity.core.descriptors import COMPILED, Implementation
from parity.core.errors import SpecError
from parity.core.settings import Settings, canonical

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


class Options(Settings):
    backend: str = Field(
        default="inductor",
        pattern=r"^\w{1,100}$",
        description="A registered back end. `aot_eager` traces as inductor does, in seconds.",
    )
    mode: Annotated[Mode, BeforeValidator(lambda value: canonical(str(value)))] = "default"
    dynamic: bool | None = Field(
        default=None, description="Default: static at first, and dynamic once a shape changes."
    )
    fullgraph: bool = Field(default=False, description="Make a graph break an error.")

    @model_validator(mode="after")
    def _modes_are_inductors(self) -> Self:
        if self.mode != "default" and self.backend != "inductor":
            raise SpecError.at("mode", f"Only inductor has modes, not {self.backend}. Remove it.")
        return self


ENTRIES = (
    Implementation(
        name="compile",
        summary="The model under torch.compile.",
        build=f"{__name__}.compiled:build",
        options=Options,
        costly=True,
        evidence=COMPILED,
    ),
)
