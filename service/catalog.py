"""Describes the installed models, for the API, the dashboard's form and `parity models`."""

from typing import Any

from pydantic import BaseModel, Field

from parity.core.descriptors import Family
from parity.core.registry import MODELS
from parity.core.settings import plain
from parity.spec.resolve import implementations


class ImplementationEntry(BaseModel):
    name: str
    summary: str
    backward: bool
    lossy: bool
    options: dict[str, Any] = Field(description="A JSON schema.")


class ModelEntry(BaseModel):
    name: str
    summary: str
    reference: str = Field(description="The default.")
    candidate: str | None = Field(description="The default.")
    implementations: list[ImplementationEntry]
    checks: list[str]
    pretrained: bool = Field(description="Whether it can load pretrained weights.")
    config: dict[str, Any] = Field(description="A JSON schema.")
    inputs: dict[str, Any] = Field(description="A JSON schema.")


def describe_model(family: Family) -> ModelEntry:
    return ModelEntry(
        name=family.name,
        summary=family.summary,
        reference=family.reference,
        candidate=family.candidate,
        implementations=[
            ImplementationEntry(
                name=each.name,
                summary=each.summary,
                backward=each.backward,
                lossy=each.lossy,
                options=plain(each.options.model_json_schema()),
            )
            for each in implementations(family).values()
        ],
        checks=list(family.checks),
        pretrained=family.pretrained,
        config=plain(family.config.model_json_schema()),
        inputs=plain(family.inputs.model_json_schema()),
    )


def describe_models() -> list[ModelEntry]:
    return [describe_model(family) for family in MODELS.values()]
