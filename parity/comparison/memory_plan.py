"""Estimates what a large model's comparison needs, and finds a way to fit it or says what would.

The figures are low on purpose: a job that might fit is tried.
"""

import shutil
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import nn

from parity.core.errors import SpecError
from parity.report.figures import size
from parity.sides import memory
from parity.sides.example import Example
from parity.sides.runner import LARGE, Placement
from parity.sides.torch.weights import storage

# Bytes for each weight. The training check keeps weights, gradients and AdamW's two moments, in
# float32 for each side and in float64 for the oracle.
_TRAINING = 2 * 16 + 32
# The gradients of both widened runs, and the weights of one.
_WIDENED = 3 * 8


@dataclass(frozen=True, kw_only=True)
class Demand:
    """In elements."""

    weights: int
    largest: int
    #: What a pass keeps for its backward, for each token, or each row of the input.
    per_row: int
    rows: int
    itemsize: int
    #: Gradients are condensed, since no tolerance is stated for their single elements.
    condensed: bool
    training: bool
    #: Of the weights, that are still to be made.
    copies: int
    #: Attention scores that are alive at once, if attention is computed plainly.
    scores: int = 0

    @property
    def kept(self) -> int:
        """Bytes that do not depend on the inputs."""
        if self.training:
            return self.weights * _TRAINING
        if not self.condensed:
            return self.weights * 2 * self.itemsize
        module = min(self.weights, storage.STREAMED) * (2 * self.itemsize + _WIDENED)
        return max(self.largest * self.itemsize, module)

    def passes(self, *, oracle: bool) -> int:
        return self.per_row * self.rows * (8 if oracle and self.condensed else self.itemsize)


def demand_of(
    module: nn.Module,
    example: Example,
    dtype: torch.dtype,
    checks: Collection[str],
    *,
    automatic: bool,
    copies: int,
) -> Demand:
    """`module` may be on the meta device."""
    weights = list(module.parameters())
    data = next((example.tensors()[name] for name in example.data), torch.empty(0))
    rows = data.numel() // (data.shape[-1] if data.is_floating_point() and data.numel() > 1 else 1)
    return Demand(
        weights=sum(weight.numel() for weight in weights),
        largest=max((weight.numel() for weight in weights), default=0),
        # Each matrix keeps its input, and the operator after it keeps its output.
        per_row=sum(sum(weight.shape) for weight in weights if weight.ndim == 2),
        rows=rows if data.ndim < 4 else len(data),
        itemsize=dtype.itemsize,
        condensed=automatic,
        training="training" in checks,
        copies=copies,
        scores=_scores(module, example, data),
    )


def _scores(module: nn.Module, example: Example, data: torch.Tensor) -> int:
    """Each layer keeps its probabilities for the backward, in which one layer has two more."""
    if len(example.queries_and_keys) == 2:
        query, key = (example.tensors()[name] for name in example.queries_and_keys)
        return 3 * query.shape[:-1].numel() * key.shape[-2]
    config = getattr(module, "config", None)
    heads, layers = (getattr(config, f"num_{n}", 0) for n in ("attention_heads", "hidden_layers"))
    if data.ndim not in (2, 3) or not (isinstance(heads, int) and isinstance(layers, int)):
        return 0
    return (layers + 2) * heads * data.shape[0] * data.shape[1] ** 2


def plan_memory(demand: Demand, device: torch.device) -> Placement:
    """Raises `SpecError` if nothing fits."""
    if demand.weights < LARGE:
        return Placement(oracle_on_host=_scores_need_host(demand, device, demand.weights * 8))
    host, stored = memory.available(torch.device("cpu")), demand.weights * demand.itemsize
    in_memory = min(stored * demand.copies, int(storage.MEMORY_SHARE * memory.host_limit()))
    on_disk, folder = stored * demand.copies - in_memory, storage.folder()
    if on_disk > (free := shutil.disk_usage(folder).free):
        raise SpecError.at(
            "config",
            f"The model has {demand.weights / 1e9:.1f} billion weights, which need {size(on_disk)} "
            f"of disk, and {folder} has {size(free)}. Set PARITY_CACHE_DIR to a larger disk, or "
            "use smaller sizes, as size: tiny does.",
        )
    if memory.shares_host_memory(device):
        _require(demand, host - in_memory, "this machine", oracle=True)
        return Placement()
    room = memory.available(device)
    resident = stored * demand.copies
    whole = resident + demand.kept + demand.passes(oracle=False) <= room
    room -= resident if whole else 0
    _require(demand, room, str(device), oracle=False)
    oracle_on_host = demand.kept + demand.passes(oracle=True) > room
    if oracle_on_host:
        _require(demand, host - in_memory, "this machine", oracle=True)
    oracle_on_host |= _scores_need_host(demand, device, demand.kept + resident * whole)
    return Placement(weights_on_host=not whole, oracle_on_host=oracle_on_host)


def _scores_need_host(demand: Demand, device: torch.device, beside: int) -> bool:
    """No accelerator has fused attention in float64, so its oracle holds every score. Scores refuse
    no job, since the CPU has such a kernel, and the reference may use it."""
    if not demand.scores or memory.shares_host_memory(device):
        return False
    needed, room = beside + demand.passes(oracle=True) + 8 * demand.scores, memory.available(device)
    return needed > room and memory.available(torch.device("cpu")) > room


def _require(demand: Demand, room: int, where: str, *, oracle: bool) -> None:
    # A pass of the whole model and the judging of one module do not overlap.
    beside = demand.kept if demand.training or not demand.condensed else 0
    passes = demand.passes(oracle=oracle)
    if (needed := max(demand.kept, beside + passes)) <= room:
        return
    field, advice = "config", "Use smaller sizes, as size: tiny does"
    if demand.training:
        field, advice = "checks", "Leave out the training check, which holds several whole copies"
    elif not demand.condensed and demand.kept > room:
        field, advice = "tolerance", "Use tolerance: auto, which need not hold whole gradients"
    elif demand.kept <= room and (rows := demand.rows * (room - beside) // passes):
        field, advice = "inputs", f"Use at most {rows:,} tokens or rows in all"
    raise SpecError.at(
        field,
        f"With {demand.weights / 1e9:.2g} billion weights, the comparison needs at least "
        f"{size(needed)} of memory, and {where} has {size(max(room, 0))} to spare. {advice}, or "
        "give it more memory.",
    )
