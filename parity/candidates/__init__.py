"""Implementations that suit any model. Each folder's `__init__` lists them in `ENTRIES`."""
