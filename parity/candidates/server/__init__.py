"""An inference server that speaks OpenAI's completions protocol."""

import re
from typing import Annotated

from pydantic import AfterValidator, Field

from parity.core.descriptors import Implementation
from parity.core.settings import URL, NotAFlag, Settings
from parity.spec.schema import Text


def _base_url(value: str) -> str:
    found = re.fullmatch(r"(https?://[^/@?#\s]+)(/[^@?#\s]*)?", value.strip(), re.IGNORECASE)
    if found is None:
        # It is not quoted, since it may hold a key.
        raise ValueError(
            "Write it as http://host:port/v1, with no user, password or query. "
            "A key goes in the variable PARITY_INFERENCE_KEY."
        )
    return found[1] + ((found[2] or "").rstrip("/").removesuffix("/completions") or "/v1")


class Options(Settings):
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
        name="server",
        summary="An inference server, such as vLLM, SGLang or llama.cpp, by its log-probabilities.",
        runner="parity.sides.server.runner:make_runner",
        options=Options,
        models=("hf",),
        backward=False,
        float64=False,
        costly=True,
        remote=True,
    ),
)
