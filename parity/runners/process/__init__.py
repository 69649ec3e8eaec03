"""Runs a side in another process, which may belong to another Python environment."""
