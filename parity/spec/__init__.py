"""Reads and validates specs, and expands them into cases. Does not import torch."""
