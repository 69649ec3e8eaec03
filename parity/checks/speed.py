"""The speed check: warmed, interleaved and synchronised timings."""

import math
import statistics
import time
from collections.abc import Callable

from parity.checks.bare import bare_pass, wants_backward
from parity.checks.outcome import Outcome
from parity.checks.settings import SpeedSettings
from parity.comparison.pair import Pair
from parity.report.base import Verdict
from parity.report.measurements import Speed, Timing
from parity.runners.devices import synchronize
from parity.runners.runner import Runner

# A sample shorter than this mostly measures the clock and the scheduler, so passes are batched.
_SHORTEST_SAMPLE = 0.005


def _sample(side: Runner, run: Callable[[], None], passes: int) -> float:
    with side.running("speed"):
        synchronize(side.device)
        start = time.perf_counter()
        for _ in range(passes):
            run()
        synchronize(side.device)
        return (time.perf_counter() - start) / passes


def _timing(samples: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median=median, lower_quartile=lower, upper_quartile=upper)


def check(pair: Pair, settings: SpeedSettings) -> Outcome:
    backward = wants_backward(pair)
    sides = (pair.reference, pair.candidate)
    runs = [bare_pass(pair, side, backward=backward) for side in sides]
    warm = min(_sample(side, run, 1) for side, run in zip(sides, runs, strict=True))
    passes = min(100, math.ceil(_SHORTEST_SAMPLE / warm))
    samples: tuple[list[float], list[float]] = [], []
    for repeat in range(settings.repeats):
        # Each goes first in turn, so that neither always meets the other's warm caches.
        for index in (repeat % 2, 1 - repeat % 2):
            samples[index].append(_sample(sides[index], runs[index], passes))
    reference, candidate = _timing(samples[0]), _timing(samples[1])
    speed = Speed(
        reference=reference,
        candidate=candidate,
        speedup=reference.median / candidate.median,
        repeats=settings.repeats,
        backward=backward,
    )
    message = (
        f"a pass takes {candidate.median * 1e3:.3g} ms against the reference's "
        f"{reference.median * 1e3:.3g} ms, a speed-up of {speed.speedup:.2f}"
    )
    # Only a shortfall beyond the spread counts, so that a noisy machine raises no false alarm.
    slow = reference.upper_quartile / candidate.lower_quartile < (settings.min_speedup or 0)
    if slow:
        message += f", short of the {settings.min_speedup:g} asked for"
    outcome = Outcome(sections={"speed": speed})
    outcome.find("speed", Verdict.FAIL if slow else Verdict.PASS, message)
    return outcome
