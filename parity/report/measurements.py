"""The sections that the training, memory, speed, decode and dump checks add to a case."""

from pydantic import Field

from parity.report.base import Number, Part, Verdict


class TrainingStep(Part):
    step: int
    reference_loss: Number
    candidate_loss: Number = Field(description="On the candidate's own trajectory.")
    ratio: Number = Field(description="The step's worst error divided by its limit.")


class Training(Part):
    steps: list[TrainingStep]
    first_failing_step: int | None = None


class PeakMemory(Part):
    """The most bytes of tensors alive at once, beyond the weights and inputs."""

    forward: int
    backward: int | None = Field(default=None, description="Over a forward and backward pass.")
    fits: bool | None = Field(default=None, description="Null without a budget.")

    @property
    def peak(self) -> int:
        return max(self.forward, self.backward or 0)


class Memory(Part):
    reference: PeakMemory
    candidate: PeakMemory
    budget: int | None = None
    ratio: Number = Field(description="The candidate's peak over the reference's.")


class Timing(Part):
    """Seconds for one pass."""

    median: float
    lower_quartile: float
    upper_quartile: float


class Speed(Part):
    reference: Timing
    candidate: Timing
    speedup: Number = Field(description="The reference's median over the candidate's.")
    repeats: int
    backward: bool = Field(description="Whether a pass includes the backward pass.")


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


class PairedTensor(Part):
    """A dumped tensor, or a part of one, that is a module's input or output."""

    name: str = Field(description="Its name in the dump.")
    module: str = Field(description="Its dotted name in the reference; empty for the whole model.")
    is_input: bool = Field(
        default=False, description="It goes into `module`, and was made by the module around that."
    )
    layout: str = Field(default="", description="How it was read, if not as it stands.")
    verdict: Verdict
    relative: Number = Field(description="The error made since the paired tensors before it.")
    ratio: Number = Field(description="That error divided by its limit: above 1 fails.")


class Stretch(Part):
    """Consecutive modules with no dumped tensor. They are judged together, at the next one."""

    modules: list[str] = Field(description="Their dotted names, in the order of the pass.")
    judged_at: str | None = Field(
        default=None, description="The next paired module; null if nothing judges them."
    )


class Dump(Part):
    paired: list[PairedTensor] = Field(default=[], description="In the order of the pass.")
    unpaired: list[str] = Field(default=[], description="Dumped tensors that match no module's.")
    uncovered: list[Stretch] = []
