"""The time that a diagnosis may take."""

import time


class OutOfTime(BaseException):
    """Not an `Exception`, so that it passes through a side's own handlers and is not its fault."""


class Clock:
    def __init__(self, seconds: float) -> None:
        self._deadline = time.monotonic() + seconds

    @property
    def left(self) -> float:
        return self._deadline - time.monotonic()

    def check(self) -> None:
        if self.left <= 0:
            raise OutOfTime

    def share(self, fraction: float) -> "Clock":
        """A clock for one step, which leaves the rest of the time to the steps after it."""
        return Clock(self.left * fraction)
