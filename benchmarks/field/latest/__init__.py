"""20 more mechanisms from public bug reports, each as reported and repaired.

The cases are model-written and model-labelled: small re-creations, with none of the projects' code.
Each comes with an ordinary input, on which its fault does not show.
"""

from ..entries import Entry
from . import attention, operators, serving, training

ENTRIES: list[Entry] = [*attention.ENTRIES, *serving.ENTRIES, *operators.ENTRIES, *training.ENTRIES]
