"""Entries of the field benchmark that once went wrong."""

import torch

import parity
from benchmarks.field.fresh import ENTRIES


def test_a_stale_cache_is_placed_whatever_calls_the_widened_copies_have_seen():
    entry = next(each for each in ENTRIES if each.name.endswith("rotary-cache-keyed-by-shape"))
    torch.manual_seed(100)
    sides = entry.make()
    report = parity.compare(sides.reference, sides.candidate, sides.args, sides.kwargs, seed=100)
    assert report.diagnosis.module == entry.module
