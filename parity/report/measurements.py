"""What the training, memory and speed checks measured."""

from pydantic import Field

from parity.report.base import Number, Part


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
