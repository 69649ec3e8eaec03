"""What a runner is asked to do."""

from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from parity.sides.example import Example

#: Tensors under the names that they have in the plain module.
Weights = Mapping[str, Tensor]
#: From the side's module and its own copy of the inputs, to the outputs to compare.
Caller = Callable[[Any, Example], Any]


def call_once(module: Any, inputs: Example) -> Any:
    returned = module(*inputs.args, **inputs.kwargs)
    if inputs.results:
        returned = {name: t for name, t in inputs.tensors().items() if name in inputs.results}
    return inputs.select(returned)


class ModuleCall(NamedTuple):
    """One call of a submodule: its name, and how many calls of it came before."""

    name: str
    number: int = 0


class Perturbation(NamedTuple):
    """Small random changes inside a run, of the size of the job's rounding.

    rounding: the operators round as another sound implementation's might, and near ties may flip.
    rounding, ranks kept: the same, where a top-k or a sort is decided in float32.
    choices: only the near ties. constants: each constant and table is off by one rounding.
    """

    kind: Literal["rounding", "rounding, ranks kept", "choices", "constants"]
    draw: int
    #: Whose rounding it is. Default: the job's.
    dtype: torch.dtype | None = None


@dataclass(frozen=True, kw_only=True)
class Request:
    """One pass of one side."""

    #: The inputs, with any upstream gradients that are not to be drawn from the seed.
    example: Example
    #: Replacements for some of the weights.
    weights: Weights = field(default_factory=dict)
    #: Widen every operator to this dtype. None runs the side untouched, in the job's dtype.
    dtype: torch.dtype | None = None
    #: Casts to bfloat16 still round, and `Result.in_bfloat16` says if there were any.
    keep_bfloat16: bool = False
    perturbation: Perturbation | None = None
    #: Whether gradients are enabled, and whether the backward pass is then made.
    grad: bool = False
    backward: bool = False
    #: Add up each weight matrix's gradient in groups of so many rows; 1 keeps it whole.
    condense: int = 1
    #: For dropout and the like. Default: the job's.
    seed: int | None = None
    #: Run on a new copy of the side, which no earlier call has left state in.
    fresh: bool = False
    #: Put margins around inputs and new tensors. Margins and new tensors are filled with NaN, or
    #: with zeros for those that are named in `zeroed`.
    guarded: bool = False
    zeroed: Collection[str] = ()
    #: List the operators and compiled regions that run, in `Result.events`.
    trace: bool = False
    #: List what its own Python ran, in `Result.instructions`.
    instructions: bool = False
    #: How the side is called. Another function may make several steps of cached decoding, say.
    call: Caller = call_once
    #: Call only the submodule of this name. The example then holds that submodule's arguments.
    module: str = ""
    #: Copy the arguments of these calls to `Result.module_inputs`.
    record: Collection[ModuleCall] = ()
    #: Copy the values inside the side to `Result.inner_values`.
    inner_values: bool = False
