"""Held-out faults: mechanisms from public bug reports, each on an ordinary input, and repaired."""

from ..entries import Entry
from . import attention, convolutions, linears, losses, norms, recurrences, scalars

ENTRIES: tuple[Entry, ...] = (
    *attention.ENTRIES,
    *convolutions.ENTRIES,
    *linears.ENTRIES,
    *losses.ENTRIES,
    *norms.ENTRIES,
    *recurrences.ENTRIES,
    *scalars.ENTRIES,
)
