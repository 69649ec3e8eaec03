"""Runs a side in other arithmetic: widened, with other rounding, or a slice at a time."""
