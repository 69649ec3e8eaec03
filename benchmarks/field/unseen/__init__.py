"""Held-out entries, written without sight of how the two sides are judged."""

from ..entries import Entry

ENTRIES: tuple[Entry, ...] = ()
