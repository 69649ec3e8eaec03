"""25 kernel tests as inference engines write them, each sound and with one planted fault.

The cases are model-written and model-labelled. They follow the calling conventions of the tests
that their summaries name, and share no code with them.
"""

from ..entries import Entry
from . import attention, caches, experts, layers, matmuls, paged, quantisers, sampling

ENTRIES: list[Entry] = [
    *paged.ENTRIES,
    *attention.ENTRIES,
    *caches.ENTRIES,
    *layers.ENTRIES,
    *quantisers.ENTRIES,
    *matmuls.ENTRIES,
    *experts.ENTRIES,
    *sampling.ENTRIES,
]
