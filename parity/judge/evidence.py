"""What the automatic rule knows about a tensor, besides the two sides' values."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import torch
from torch import Tensor

from parity.judge.statistics import Distance

#: The fields of `Evidence` that cost further runs of a model.
Costly = Literal[
    "reference32",
    "candidate32",
    "noise",
    "noise32",
    "stored_rounding",
    "wide_reruns",
    "quantisation",
]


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
class WideReruns:
    """The widened candidate's error against the oracle, on inputs moved by less than a rounding."""

    #: The least in any of the reruns.
    error: Distance
    #: The most that it changed from one to another. A fault hardly changes; rounding does.
    noise: Distance


@dataclass(frozen=True, kw_only=True)
class Evidence:
    oracle: Tensor
    #: The dtype that the two sides ran in.
    dtype: torch.dtype
    #: The candidate in float64 or, if it refuses that in a 16-bit job, in float32.
    wide: Tensor | None = None
    #: That run took another path than the real one, so it cannot stand for it.
    wide_is_other_code: bool = False
    #: In a float16 job whose candidate casts to bfloat16, and whose reference does not.
    bfloat16_casts: Bfloat16Casts | None = None
    #: If the candidate quantises: the most error that a sound quantiser would cause.
    quantisation: Distance | None = None
    #: For a gradient, the RMS of the largest one of all, and of the largest beside it.
    largest_gradient: float = 0.0
    nearby_gradient: float = 0.0
    #: False where the values are so extreme that only logic and finiteness mean anything.
    precision: bool = True

    #: A rerun takes so long that it is made only where it could change the verdict.
    slow_reruns: bool = False
    #: Those of the fields below that have not been measured yet, or not in full.
    unmeasured: frozenset[Costly] = frozenset()
    #: Each side in float32; None if it cannot run there.
    reference32: Tensor | None = None
    candidate32: Tensor | None = None
    #: The reference's worst error over reruns that round differently.
    noise: Distance = field(default_factory=Distance)
    #: The same of the reference in float32, in a 16-bit job.
    noise32: Distance = field(default_factory=Distance)
    #: For an integer tensor, where those reruns disagree with the oracle. Measured with `noise`.
    unstable: Tensor | None = None
    #: How far this tensor moves when weights derived in 16 bits move by their rounding.
    stored_rounding: Distance = field(default_factory=Distance)
    wide_reruns: WideReruns | None = None

    def require(self, *names: Costly) -> "Evidence":
        for name in names:
            if name in self.unmeasured:
                raise Unmeasured(name)
        return self
