"""Held-out entries, written by a model without sight of how the two sides are judged."""

from ..entries import Entry
from . import attention, convolutions, experts, losses, mlps, norms, pretrained, rotary, scans

ENTRIES: tuple[Entry, ...] = (
    *attention.ENTRIES,
    *rotary.ENTRIES,
    *norms.ENTRIES,
    *mlps.ENTRIES,
    *losses.ENTRIES,
    *experts.ENTRIES,
    *convolutions.ENTRIES,
    *scans.ENTRIES,
    *pretrained.ENTRIES,
)
