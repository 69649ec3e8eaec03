"""Runs a side that is a torch module or function in this process."""
