"""Held-out faults and sound rewrites, written without reading or running parity."""

from ..entries import Entry
from . import (
    activations,
    attention,
    convolutions,
    embeddings,
    experts,
    linears,
    losses,
    norms,
    reductions,
    rotary,
    scans,
)

ENTRIES: tuple[Entry, ...] = (
    *activations.ENTRIES,
    *attention.ENTRIES,
    *convolutions.ENTRIES,
    *embeddings.ENTRIES,
    *experts.ENTRIES,
    *linears.ENTRIES,
    *losses.ENTRIES,
    *norms.ENTRIES,
    *reductions.ENTRIES,
    *rotary.ENTRIES,
    *scans.ENTRIES,
)
