"""Turns a report into its two entries."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch import Tensor, nn

from ..entries import Entry, Sides


def report(
    name: str,
    make: Callable[[bool], Sides],
    *,
    source: str,
    fault: str,
    repair: str,
    module: str = "",
) -> tuple[Entry, Entry]:
    """`make` takes whether the candidate is faulty, and draws the same input either way."""
    return (
        Entry(
            name=f"further/{name}",
            summary=f"{source}: {fault}",
            make=partial(make, True),
            fault=True,
            module=module,
        ),
        Entry(
            name=f"further/{name}-fixed",
            summary=f"{source}: {repair}",
            make=partial(make, False),
            fault=False,
        ),
    )


def twins(reference: nn.Module, candidate: nn.Module, *args: Tensor, **options: Any) -> Sides:
    """Two modules with the reference's weights."""
    candidate.load_state_dict(reference.state_dict())
    return Sides(reference, candidate, args, options=options)
