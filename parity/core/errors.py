"""The exceptions. A mismatch between reference and candidate is a result, never an exception."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from difflib import get_close_matches

_OUT_OF_MEMORY = re.compile(
    r"out of memory|can't allocate memory|bad_alloc|ALLOC_FAILED|MemoryError"
)
# A kernel that cannot be launched on these arguments also raises a "CUDA error", and is a refusal.
_DEVICE_FAULT = re.compile(
    r"illegal (memory access|instruction)|misaligned address|device-side assert|launch failure"
    r"|launch timed out|uncorrectable ECC|EXECUTION_FAILED|memory access fault|ended with status"
    r"|its process ended",
    re.IGNORECASE,
)


@dataclass(frozen=True)
class Problem:
    """One thing wrong with a spec. `field` is a dotted path, empty for the document as a whole."""

    field: str
    message: str

    def __str__(self) -> str:
        return f"{self.field}: {self.message}" if self.field else self.message


class SpecError(ValueError):
    """The request itself is wrong. Each problem names the field, the value and the fix."""

    def __init__(self, *problems: Problem) -> None:
        super().__init__(*problems)
        self.problems = problems

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))

    @classmethod
    def at(cls, field: str, message: str) -> "SpecError":
        return cls(Problem(field, message))

    def within(self, prefix: str) -> "SpecError":
        """The same problems, with `prefix` in front of each field's path."""
        return SpecError(
            *(Problem(".".join(filter(None, (prefix, p.field))), p.message) for p in self.problems)
        )


class Refusal(Exception):
    """The reference or candidate does not support the request. Shown without a traceback."""


class Unsupported(Refusal):
    """A request needs an ability that the side's runner does not have."""


class Relayed(Exception):
    """What was raised in another process, as it was described there."""


class Raised(Exception):
    """The reference or candidate (`side`) raised `cause` while it was being built or run."""

    def __init__(self, side: str, stage: str, cause: BaseException) -> None:
        super().__init__(describe(cause))
        self.side = side
        self.stage = stage
        self.cause = cause


class SideError(Raised):
    """The side turned the request down. Other requests can still be made of it."""


class Crash(Raised):
    """The device failed, or memory ran out. This is never taken for a refusal: it ends the case."""


def is_out_of_memory(error: BaseException) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def is_device_fault(error: BaseException) -> bool:
    return _DEVICE_FAULT.search(str(error)) is not None


def is_crash(error: BaseException) -> bool:
    return is_out_of_memory(error) or is_device_fault(error)


def describe(error: BaseException) -> str:
    """An exception as one line, with its message cut to 1,000 characters."""
    text = printable(" ".join(str(error).split())[:1000])
    if isinstance(error, Refusal | SpecError | Raised | Relayed):
        return text
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def printable(text: str) -> str:
    """With any lone surrogate spelt out, since UTF-8 and so JSON have none."""
    return text.encode(errors="backslashreplace").decode()


def shown(value: object) -> str:
    """A user's value, short enough to quote in a message."""
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:77]}..."


def unknown_name(kind: str, name: object, known: Iterable[str]) -> str:
    """The message for a name that is not among `known`, with its nearest match."""
    choices = sorted(known)
    message = f"No {kind} named {shown(name)}."
    lowered = {choice.lower(): choice for choice in choices}
    typed = str(name)[:80].lower()
    # Try swapped letters first: they are the commonest typo, and difflib matches `modle` to `mode`.
    swapped = [choice for choice in lowered if sorted(choice) == sorted(typed)]
    if nearest := swapped or get_close_matches(typed, lowered, n=1):
        message += f" Did you mean {lowered[nearest[0]]!r}?"
    if not choices:
        return f"{message} There are none to set here: remove it."
    return f"{message} Known: {', '.join(choices[:30])}{', ...' if len(choices) > 30 else ''}."
