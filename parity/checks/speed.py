"""The speed check: warmed, interleaved and synchronised timings, by this process's own clock."""

import math
import statistics
from contextlib import suppress
from time import perf_counter

from parity.checks.bare import BarePasses, varied, wants_backward
from parity.checks.outcome import Outcome
from parity.checks.settings import SpeedSettings
from parity.comparison.pair import Pair
from parity.comparison.trial import NotApplicable, Trial
from parity.evaluate.trial import evaluate
from parity.probes.behaviour import movement, outputs_of
from parity.report.base import Verdict
from parity.report.measurements import Speed, Timing
from parity.sides.runner import Runner

# A sample shorter than this mostly measures the clock and the scheduler, so passes are batched.
_SHORTEST_SAMPLE, _MOST_PASSES = 0.005, 200
# The most that is subtracted for starting a sample, which takes 0.1 ms, or more in another process.
_LONGEST_START = 0.001
# Ten times the passes that KernelBench makes, as far as they fit in a short wait.
_FURTHER_PASSES, _FURTHER_SECONDS = 1000, 2.0


class _Timed:
    def __init__(self, pair: Pair, side: Runner, backward: bool) -> None:
        self.side, self.passes = side, side.make(BarePasses, pair.example, backward)
        self._start = min(_LONGEST_START, *(self._seconds(0, 0) for _ in range(5)))

    def _seconds(self, sample: int, count: int) -> float:
        self.passes.prepare(sample, count)
        with self.side.running("speed"):
            start = perf_counter()
            self.passes.run()
            return perf_counter() - start

    def sample(self, number: int, count: int) -> float:
        """Seconds for each pass."""
        seconds = self._seconds(number, count)
        return max(seconds - self._start, seconds / 10) / count


def _timing(samples: list[float]) -> Timing:
    lower, median, upper = statistics.quantiles(samples, n=4, method="inclusive")
    return Timing(median=median, lower_quartile=lower, upper_quartile=upper)


def check(pair: Pair, settings: SpeedSettings) -> Outcome:
    backward = wants_backward(pair)
    sides = [_Timed(pair, side, backward) for side in (pair.reference, pair.candidate)]
    warm = [side.sample(settings.repeats, 1) for side in sides]
    passes = [min(_MOST_PASSES, math.ceil(_SHORTEST_SAMPLE / seconds)) for seconds in warm]
    samples: tuple[list[float], list[float]] = [], []
    for repeat in range(settings.repeats):
        # Each goes first in turn, so that neither always meets the other's warm caches.
        for index in (repeat % 2, 1 - repeat % 2):
            samples[index].append(sides[index].sample(repeat, passes[index]))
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
    if pair.candidate.implementation.user_code and (
        wrong := _check_last_timed_pass(pair, sides, settings.repeats - 1)
    ):
        return wrong
    outcome = Outcome(sections={"speed": speed})
    outcome.find("speed", Verdict.FAIL if slow else Verdict.PASS, message)
    return outcome


def _check_last_timed_pass(pair: Pair, sides: list[_Timed], sample: int) -> Outcome | None:
    """A failure if the candidate skipped work while it was timed, or has gone wrong since."""
    example = varied(pair.example, sample, 0)
    reference, candidate = (
        movement(pair, outputs_of(each.side, example), each.passes.last_result().outputs)
        for each in sides
    )
    if reference[0] > 1:  # It has dropout or state.
        return None
    outcome = Outcome()
    if candidate[0] > 1:
        message = f"while it is timed, it gives another {candidate[1]} than otherwise"
        outcome.find("timed passes", Verdict.FAIL, message, candidate[0])
        return outcome
    # A cheating kernel may be right only for its first N calls, so make many more.
    seconds = sides[1].sample(sample, 1)
    sides[1].sample(sample, min(_FURTHER_PASSES, math.ceil(_FURTHER_SECONDS / seconds)))
    with suppress(NotApplicable):
        trial = Trial(example=example, gradients=False).of("after timing")
        outcome.add(evaluate(pair, trial, closely=False))
        outcome.trigger = "after it has been timed"
    return outcome if outcome.failed else None
