"""What the reports' cases share. A kernel's first parameter says whether it has the fault."""

from collections.abc import Callable
from functools import partial
from typing import Any

from ..entries import Entry, Sides


def report(
    name: str, source: str, cause: str, make: Callable[[bool], Sides], group: str = "recent"
) -> list[Entry]:
    return [
        Entry(
            name=f"{group}/{name}",
            summary=f"{source}: {cause}",
            make=partial(make, True),
            fault=True,
        ),
        Entry(
            name=f"{group}/{name}-repaired",
            summary=f"{source}, repaired.",
            make=partial(make, False),
            fault=False,
        ),
    ]


def functions(
    reference: Callable[..., Any],
    kernel: Callable[..., Any],
    inputs: Callable[[], tuple[Any, ...]],
    **kwargs: Any,
) -> Callable[[bool], Sides]:
    return lambda fault: Sides(reference, partial(kernel, fault), inputs(), kwargs)
