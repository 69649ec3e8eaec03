"""The model in ONNX Runtime: exported here, or from a file of the user's."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from parity.core.descriptors import Implementation
from parity.core.errors import SpecError
from parity.core.settings import FILE, AnyCase, NotAFlag, Settings
from parity.spec.schema import Text


class Options(Settings):
    file: Text | None = Field(
        default=None, json_schema_extra=FILE, description="A finished .onnx file to run instead."
    )
    optimize: bool = Field(
        default=False, description="Fuse it with ONNX Runtime's transformer optimiser first."
    )
    model_type: str | None = Field(
        default=None, description="The optimiser's patterns, such as bert or gpt2."
    )
    exporter: Annotated[Literal["auto", "dynamo", "torchscript"], AnyCase] = Field(
        default="auto", description="`auto` is dynamo; with `optimize`, torchscript if that works."
    )
    opset: Annotated[int, Field(ge=7, le=99), NotAFlag] | None = None
    dynamic: bool = Field(default=True, description="Leave free every axis that the model can.")

    @model_validator(mode="after")
    def _all_apply(self) -> Self:
        if self.file and (idle := self.model_fields_set & {"exporter", "opset", "dynamic"}):
            raise SpecError.at(min(idle), "With `file`, nothing is exported. Remove one of them.")
        if self.model_type and not self.optimize:
            raise SpecError.at("model_type", "Only the optimiser uses it. Set optimize: true.")
        return self


ENTRIES = (
    Implementation(
        name="onnx",
        summary="The model in ONNX Runtime, with or without its transformer optimiser.",
        runner=f"{__name__}.loading:make_runner",
        options=Options,
        backward=False,
        float64=False,
        costly=True,
        evidence="^onnxruntime$",
    ),
)
