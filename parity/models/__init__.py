"""The model families. Each is a folder whose `__init__` lists a `Family` in `ENTRIES`, and
imports no torch; its `model.py` holds the `Model`, and the other files its implementations."""

from parity.models.family import Family
from parity.registry import Registry

MODELS: Registry[Family] = Registry("model", __name__)
