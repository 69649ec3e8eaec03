"""Faults and sound rewrites, a file for each family.

An entry changes the reference as an engineer porting or optimising it would. Its case is the
family's usual one, changed only to switch on the option, mode or check that the entry is about:
finding the input that exposes a fault is the judge's work.
"""

from benchmarks.detection.catalogue import (
    bert,
    convnet,
    fairseq,
    gpt2,
    overlapped,
    rotary,
    sdpa,
)

FAMILIES = {
    source.FAMILY.name: source.FAMILY
    for source in (sdpa, bert, gpt2, overlapped, rotary, fairseq, convnet)
}
CATALOGUE = {entry.name: entry for family in FAMILIES.values() for entry in family.entries}
