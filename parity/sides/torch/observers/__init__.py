"""Each watches one pass, through `operators.py` or `calls.py`, and returns what it saw as data."""
