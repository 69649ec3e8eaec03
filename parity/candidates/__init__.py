"""The implementations that suit any model, and their options. This file imports no torch."""

import re
from typing import Annotated, Literal, Self

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from parity.core.descriptors import COMPILED, Implementation
from parity.core.errors import SpecError
from parity.core.settings import FILE, URL, AnyCase, Dtype, NotAFlag, Settings, canonical
from parity.models.sdpa import ChunkedOptions
from parity.spec.schema import Text

Mode = Literal["default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs"]


class AutocastOptions(Settings):
    dtype: Dtype = Field(default="bfloat16", description="bfloat16 or float16.")

    @model_validator(mode="after")
    def _sixteen_bits(self) -> Self:
        if self.dtype not in ("bfloat16", "float16"):
            raise SpecError.at("dtype", f"Got {self.dtype}. Write bfloat16 or float16.")
        return self


class CheckpointOptions(Settings):
    modules: list[str] = Field(
        default=[],
        max_length=100,
        description="Globs over module names or class names. Default: the model's stacked layers.",
    )
    reentrant: bool = Field(default=False, description="torch's older variant, `use_reentrant`.")
    preserve_rng_state: bool = Field(default=True, description="Repeat the same dropout.")


class CompileOptions(Settings):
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


class ExportOptions(Settings):
    dynamic: bool = Field(default=True, description="Leave free every axis that the model can.")
    decompose: bool = Field(
        default=False, description="Lower it to Core ATen operators, as a deployment does."
    )


class Int8Options(Settings):
    exclude: list[str] = Field(
        default=[], max_length=100, description="Globs over the names of layers to leave alone."
    )


class OnnxOptions(Settings):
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


def _base_url(value: str) -> str:
    found = re.fullmatch(r"(https?://[^/@?#\s]+)(/[^@?#\s]*)?", value.strip(), re.IGNORECASE)
    if found is None:
        # It is not quoted, since it may hold a key.
        raise ValueError(
            "Write it as http://host:port/v1, with no user, password or query. "
            "A key goes in the variable PARITY_INFERENCE_KEY."
        )
    return found[1] + ((found[2] or "").rstrip("/").removesuffix("/completions") or "/v1")


class ServerOptions(Settings):
    url: Annotated[Text, AfterValidator(_base_url)] = Field(
        json_schema_extra=URL, description="Where its API starts: http://127.0.0.1:8080/v1"
    )
    model: Text | None = Field(
        default=None, description="Its name for the model. Default: the first that it lists."
    )
    top: Annotated[int, Field(ge=1, le=1000), NotAFlag] = Field(
        default=10, description="How many log-probabilities to ask for at each position."
    )
    timeout: Annotated[float, Field(gt=0, le=3600), NotAFlag] = Field(
        default=120, description="Seconds for each request."
    )


ENTRIES = (
    Implementation(
        name="autocast",
        summary="Float32 weights under torch.autocast, held to the reference's error in 16 bits.",
        build=f"{__name__}.wrappers:with_autocast",
        options=AutocastOptions,
        working_dtype=lambda options: options.dtype,
        evidence="^autocast$",
    ),
    Implementation(
        name="checkpoint",
        summary="The model with each layer under torch.utils.checkpoint.",
        build=f"{__name__}.wrappers:with_checkpoints",
        options=CheckpointOptions,
        evidence="^checkpoint$",
    ),
    Implementation(
        name="chunked-sdpa",
        summary="The model with F.scaled_dot_product_attention replaced by chunked attention.",
        build=f"{__name__}.chunked_patch.patch:build",
        options=ChunkedOptions,
        evidence="ChunkedAttention",
    ),
    Implementation(
        name="compile",
        summary="The model under torch.compile.",
        build=f"{__name__}.wrappers:compiled",
        options=CompileOptions,
        costly=True,
        evidence=COMPILED,
    ),
    Implementation(
        name="export",
        summary="The graph that torch.export captures, run at other shapes and masks too.",
        build=f"{__name__}.export:Exported",
        options=ExportOptions,
        costly=True,
        evidence="^exported program$",
    ),
    Implementation(
        name="int8",
        summary="Linear and convolution weights in int8, with a scale for each output channel.",
        build=f"{__name__}.wrappers:in_int8",
        options=Int8Options,
        backward=False,
        float64=False,
    ),
    Implementation(
        name="onnx",
        summary="The model in ONNX Runtime, with or without its transformer optimiser.",
        runner=f"{__name__}.onnx:make_runner",
        options=OnnxOptions,
        backward=False,
        float64=False,
        costly=True,
        evidence="^onnxruntime$",
    ),
    Implementation(
        name="server",
        summary="An inference server, such as vLLM, SGLang or llama.cpp, by its log-probabilities.",
        runner="parity.sides.server.runner:make_runner",
        options=ServerOptions,
        models=("hf",),
        backward=False,
        float64=False,
        costly=True,
        remote=True,
    ),
)
