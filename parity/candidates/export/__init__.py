"""The model as a `torch.export` program."""

from pydantic import Field

from parity.core.descriptors import Implementation
from parity.core.settings import Settings


class Options(Settings):
    dynamic: bool = Field(default=True, description="Leave free every axis that the model can.")
    decompose: bool = Field(
        default=False, description="Lower it to Core ATen operators, as a deployment does."
    )


ENTRIES = (
    Implementation(
        name="export",
        summary="The graph that torch.export captures, run at other shapes and masks too.",
        build=f"{__name__}.program:build",
        options=Options,
        costly=True,
        evidence="^exported program$",
    ),
)
