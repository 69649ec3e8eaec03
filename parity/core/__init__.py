"""Errors, settings, and the descriptors and registries of the parts that a spec can name."""
