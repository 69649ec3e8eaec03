"""The model families. Each is a folder whose `__init__` lists a `Family` in `ENTRIES`, and
imports no torch; its `model.py` holds the `Model`, and the other files its implementations."""
