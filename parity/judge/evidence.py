"""What the automatic rule knows about a tensor, besides the two sides' values."""

from dataclasses import dataclass, field, replace
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from parity.judge.rule import LOGIC_TO_FLOAT32
from parity.judge.sample import Sample
from parity.judge.statistics import Gap

#: The fields of `Evidence` that cost further runs of a model.
Costly = Literal["reference32", "candidate32", "noise", "noise32", "stored_rounding", "untied"]


class Unmeasured(Exception):
    """The verdict depends on a costly field. The caller measures it, and judges again."""

    def __init__(self, name: Costly) -> None:
        self.name = name


class Bfloat16Casts(NamedTuple):
    """A widened run of the candidate, without and with the rounding of its casts to bfloat16."""

    what: Literal["tables", "values"]
    unrounded: Tensor
    rounded: Tensor


@dataclass(frozen=True, kw_only=True)
class Evidence:
    oracle: Tensor
    #: The dtype that the two sides ran in.
    dtype: torch.dtype
    #: The candidate in float64. Without it the logic question is asked in float32, or not at all.
    candidate64: Tensor | None = None
    logic_in_float32: bool = False
    #: The candidate's float64 run took float32 results from outside torch.
    partly_float32: bool = False
    #: In a float16 job whose candidate casts to bfloat16, and whose reference does not.
    bfloat16_casts: Bfloat16Casts | None = None
    #: For a gradient, the RMS of the largest gradient near it, and of the largest of all.
    nearby_gradient: float = 0.0
    largest_gradient: float = 0.0
    #: The largest standard deviation of attention scores that the oracle saw, and their size.
    score_spread: float = 0.0
    score_size: float = 0.0
    #: False where the values are so extreme that only logic and finiteness mean anything.
    precision: bool = True

    #: Those of the fields below that have not been measured yet.
    unmeasured: frozenset[Costly] = frozenset()
    #: Each side in float32; None if it cannot run there.
    reference32: Tensor | None = None
    candidate32: Tensor | None = None
    #: The reference's worst error over perturbed reruns, in the job's dtype and in float32.
    noise: Gap = field(default_factory=Gap)
    noise32: Gap = field(default_factory=Gap)
    #: For an integer tensor, where those reruns disagree with the oracle. Measured with `noise`.
    unstable: Tensor | None = None
    #: How far this tensor moves when weights derived in 16 bits move by their rounding.
    stored_rounding: Gap = field(default_factory=Gap)
    #: The oracle and the candidate in float64, once exact ties among the inputs are broken.
    untied: tuple[Tensor, Tensor] | None = None
    #: This is the evidence on the float32 runs of a 16-bit job.
    widened: bool = False

    def require(self, *names: Costly) -> "Evidence":
        for name in names:
            if name in self.unmeasured:
                raise Unmeasured(name)
        return self

    @property
    def rerun_error(self) -> Gap:
        """The reference's worst error in `dtype`, over perturbed reruns."""
        if not self.widened:
            return self.require("noise").noise
        self.require("noise32", "stored_rounding")
        return self.noise32 + self.stored_rounding * LOGIC_TO_FLOAT32

    def in_float32(self, sample: Sample) -> "tuple[Sample, Evidence] | None":
        """The two sides' float32 runs, if logic is asked there, to be judged as a float32 job."""
        if not self.logic_in_float32 or self.reference32 is None or self.candidate32 is None:
            return None
        return (
            replace(sample, reference=self.reference32, candidate=self.candidate32),
            replace(self, dtype=torch.float32, logic_in_float32=False, widened=True),
        )
