"""Where the two sides' greedy continuations of a prompt part ways."""

from pydantic import Field

from parity.report.base import Number, Part


class Divergence(Part):
    """The first token that the two sides choose differently."""

    step: int = Field(description="Which new token it is, from 1.")
    row: int = Field(description="Which prompt of the batch, from 0.")
    before: str = Field(description="What both sides had generated until then.")
    reference: str = Field(description="The token's text or, with no tokenizer, its id.")
    candidate: str
    margin: Number = Field(description="Between those two tokens' logits, in exact arithmetic.")
    rounding: Number = Field(description="The largest margin that rounding can overturn there.")

    @property
    def is_near_tie(self) -> bool:
        return self.margin <= self.rounding


class Generation(Part):
    steps: int = Field(description="How many new tokens were compared for each prompt.")
    divergence: Divergence | None = Field(default=None, description="Null if all are the same.")
    first_failing_step: int | None = Field(
        default=None, description="The first step whose logits differ by more than rounding."
    )
