"""A second held-out set: 40 faults and 20 sound rewrites, model-written and model-labelled."""

from ..entries import Entry
from . import activations, attention, convolutions, losses, mixers, norms, rotary, tables

ENTRIES: list[Entry] = [
    *attention.ENTRIES,
    *rotary.ENTRIES,
    *norms.ENTRIES,
    *activations.ENTRIES,
    *losses.ENTRIES,
    *convolutions.ENTRIES,
    *mixers.ENTRIES,
    *tables.ENTRIES,
]
