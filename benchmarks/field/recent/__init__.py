"""20 mechanisms from public bug reports, each as reported and repaired.

The cases are model-written and model-labelled: small re-creations, with none of the projects' code.
Each comes with an ordinary input, on which its fault does not show.
"""

from ..entries import Entry
from . import layers, operators, training

ENTRIES: list[Entry] = [*operators.ENTRIES, *layers.ENTRIES, *training.ENTRIES]
