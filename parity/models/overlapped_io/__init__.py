"""A training loop over micro-batches, with transfers inline or overlapped, as in poptorch."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from parity.core.descriptors import Family, Implementation
from parity.core.errors import SpecError
from parity.core.settings import AnyCase, Count, Index, NonNegative, NotAFlag, Settings, canonical

#: How far transfers overlap compute: not at all, within one optimiser step, or across steps too.
Overlap = Literal["none", "accumulation", "iterations"]
# These count Python loops, so they need a limit even if the tensors are small.
Loop = Annotated[int, Field(ge=1, le=1000), NotAFlag]


def _mode(value: object) -> object:
    word = canonical(value) if isinstance(value, str) else value
    return "every-n" if word == "everyn" else word


class Schedule(Settings):
    """How one call's micro-batches are grouped into steps, and what comes back."""

    device_iterations: Loop = Field(default=3, description="Optimiser steps in one call.")
    gradient_accumulation: Loop = Field(default=4, description="Micro-batches in each step.")
    reduction: Annotated[Literal["mean", "sum"], AnyCase] = Field(
        default="mean", description="How a step's gradients are combined."
    )
    output_mode: Annotated[Literal["all", "sum", "final", "every-n"], BeforeValidator(_mode)] = (
        "all"
    )
    output_period: Count | None = Field(default=None, description="The n of `every-n`.")
    training: bool = True
    lr: NonNegative = Field(default=0.01, description="The learning rate of plain SGD.")

    @property
    def micro_batches(self) -> int:
        return self.device_iterations * self.gradient_accumulation

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if (self.output_mode == "every-n") != (self.output_period is not None):
            raise SpecError.at(
                "output_period", "It goes with output_mode every-n. Set both or neither."
            )
        if (self.output_period or 0) > self.micro_batches:
            raise SpecError.at(
                "output_period",
                f"Got {self.output_period}, so none of the {self.micro_batches} micro-batches "
                "would be returned. Lower it.",
            )
        if not self.training and self.gradient_accumulation > 1:
            raise SpecError.at("gradient_accumulation", "Inference has no gradients. Set it to 1.")
        return self


class Config(Schedule):
    width: Annotated[Count, Field(ge=2)] = Field(default=16, description="Features, and classes.")
    pairs: Loop = Field(default=2, description="Weight matrices for each of the two inputs.")
    input_overlap: Annotated[Overlap, AnyCase] = "iterations"
    output_overlap: Annotated[Overlap, AnyCase] = "iterations"


class Inputs(Settings):
    batch: Count = Field(default=2, description="Rows in one micro-batch.")


class OverlapOptions(Settings):
    buffers: Index = Field(default=2, description="Micro-batches in flight in each direction.")


def elements(config: Config, inputs: Inputs) -> int:
    rows = inputs.batch * config.micro_batches
    return config.width * (4 * config.pairs * config.width + 3 * rows)


ENTRIES = (
    Family(
        name="overlapped-io",
        summary="Several optimiser steps in one call: each micro-batch's outputs, and the weights.",
        model=f"{__name__}.model:OverlappedIOModel",
        config=Config,
        inputs=Inputs,
        implementations=(
            Implementation(
                name="plain",
                summary="Transfer, compute, transfer back; markers are ignored.",
            ),
            Implementation(
                name="overlapped",
                summary="Marked inputs and outputs move through bounded buffers during compute.",
                build=f"{__name__}.model:overlapped",
                options=OverlapOptions,
                evidence="overlapped (input|output)",
            ),
        ),
        weight_sizes=("width",),
        reference="plain",
        candidate="overlapped",
        checks=("forward", "memory", "speed"),
        elements=elements,
        timed=True,
        sizes={
            "config.device_iterations": "iterations",
            "config.gradient_accumulation": "accumulation",
            "inputs.batch": "batch",
        },
    ),
)
