"""Implementations that suit any model. Each folder's `__init__` lists them in `ENTRIES`."""

from parity.models.family import Implementation
from parity.registry import Registry

CANDIDATES: Registry[Implementation] = Registry("implementation", __name__)
