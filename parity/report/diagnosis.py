"""Where a failure starts, why, and the smallest case that shows it."""

from typing import Any, Literal

from pydantic import Field

from parity.report.base import Number, Part

#: The trigger of a `Smallest` that is the case itself.
NOTHING_SMALLER = "no smaller case fails"
#: How a `pattern` starts if the error is the same all over the tensor.
FACTOR, OFFSET, ZEROS = "a constant factor of", "a constant offset of", "only zeros"


class ModuleError(Part):
    """One call of one module, for the chart of error in execution order."""

    name: str = Field(description="Its dotted name in the reference; empty for the whole model.")
    stage: Literal["forward", "backward", "no_grad"] = "forward"
    relative: Number = Field(
        description="Relative error of its result, with the inherited; NaN if only run alone."
    )
    ratio: Number = Field(description="That error divided by its limit.")
    own_ratio: Number | None = Field(
        default=None, description="Error divided by limit when given the reference's inputs."
    )
    by_position: list[Number] = Field(
        default=[], description="`ratio` for each position; long ones binned by maximum."
    )


class Prediction(Part):
    """What both sides predict after one token."""

    token: str = Field(description="Its text or, with no tokenizer, its id.")
    kl: Number
    reference: list[tuple[str, Number]] = Field(description="The top five, with probabilities.")
    candidate: list[tuple[str, Number]]


class TokenAgreement(Part):
    """How a difference in logits shows in the predictions."""

    positions: int
    top_token_differs: int
    mean_kl: Number = Field(description="In nats, per token.")
    max_kl: Number
    kl: list[Number] = Field(default=[], description="By position; long ones binned by maximum.")
    text: list[Prediction] = Field(default=[], description="Up to 64 tokens around the worst one.")


class Smallest(Part):
    spec: dict[str, Any] = Field(description="A spec that fails for the same reason.")
    trigger: str = Field(description="Such as: length 129 fails, 128 passes.")
    sizes: dict[str, int] = Field(
        default={}, description="The least value that fails, by word: length, batch, layers, heads."
    )


class Diagnosis(Part):
    module: str | None = Field(
        default=None,
        description="Its dotted name in the reference; empty for the top module's own code.",
    )
    stage: Literal["forward", "backward", "no_grad"] | None = None
    cause: str | None = Field(default=None, description="Only one that closes the gap.")
    cause_kind: str | None = Field(default=None, description="Its registered name: epsilon, ...")
    agrees_in_float64: bool = Field(
        default=False, description="The error is gone there, so it is a loss of precision."
    )
    smallest: Smallest | None = None
    pattern: str | None = Field(default=None, description="Where in the tensor the error lies.")
    tokens: TokenAgreement | None = None
    modules: list[ModuleError] = []
    notes: list[str] = []
    seconds: float = 0.0

    @property
    def place(self) -> str | None:
        """The pattern, if it singles out a part of the tensor."""
        return None if (self.pattern or "").startswith((FACTOR, OFFSET, ZEROS)) else self.pattern
