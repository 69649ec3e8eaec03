"""Chunked attention in the place of torch's SDPA, inside any model that calls it."""
