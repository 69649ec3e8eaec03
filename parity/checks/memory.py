"""The memory check: the measured peak of tensor memory on each side."""

from collections.abc import Callable

import torch

from parity.checks.bare import BarePasses, wants_backward
from parity.checks.outcome import Outcome
from parity.checks.settings import MemorySettings
from parity.comparison.pair import Pair
from parity.core.errors import Refusal
from parity.judge.statistics import ratio
from parity.report.base import Verdict
from parity.report.figures import size
from parity.report.measurements import Memory, PeakMemory
from parity.sides.devices import synchronize
from parity.sides.example import Example
from parity.sides.runner import Runner
from parity.sides.tracing import traced


def _peak_on_accelerator(run: Callable[[], object], device: torch.device) -> int:
    synchronize(device)
    try:
        torch.accelerator.reset_peak_memory_stats(device)
        before = torch.accelerator.memory_allocated(device)
    except RuntimeError:
        before = 0
    # The inputs are on the device, so an allocator that counts has counted them.
    if not before:
        raise Refusal(f"torch reports no peak memory on {device.type}; use cpu")
    run()
    return torch.accelerator.max_memory_allocated(device) - before


def _peak(side: Runner, example: Example, backward: bool) -> int:
    run = BarePasses(side, example, backward).one_pass
    with side.running("memory"):
        if side.device.type != "cpu":
            return _peak_on_accelerator(run, side.device)
        with traced(memory=True) as trace:
            run()
        if not trace.cpu_peak:
            raise Refusal("torch saw no allocation: it runs outside torch, or a profiler is active")
        return trace.cpu_peak


def _measure(pair: Pair, side: Runner, budget: int | None) -> PeakMemory:
    forward = side.call(_peak, pair.example, False)
    backward = side.call(_peak, pair.example, True) if wants_backward(pair) else None
    fits = None if budget is None else max(forward, backward or 0) <= budget
    return PeakMemory(forward=forward, backward=backward, fits=fits)


def check(pair: Pair, settings: MemorySettings) -> Outcome:
    budget = None if settings.budget is None else int(settings.budget)
    reference, candidate = (
        _measure(pair, side, budget) for side in (pair.reference, pair.candidate)
    )
    memory = Memory(
        reference=reference,
        candidate=candidate,
        budget=budget,
        ratio=ratio(candidate.peak, reference.peak),
    )
    message = (
        f"peak memory is {size(candidate.peak)} against the reference's {size(reference.peak)}"
    )
    if budget is not None:
        who = {
            (True, True): "both sides fit",
            (False, True): "only the candidate fits",
            (True, False): "only the reference fits",
            (False, False): "neither side fits",
        }[bool(reference.fits), bool(candidate.fits)]
        message += f", so {who} in {size(budget)}"
    outcome = Outcome(sections={"memory": memory})
    outcome.find("memory", Verdict.FAIL if candidate.fits is False else Verdict.PASS, message)
    return outcome
