"""Optimisations as libraries really perform them."""

import os

from benchmarks.field.libraries import in_torch, in_transformers, in_triton

# Triton reads this when it is first imported, and torch and transformers import it unasked.
os.environ["TRITON_INTERPRET"] = "1"

ENTRIES = (*in_triton.ENTRIES, *in_transformers.ENTRIES, *in_torch.ENTRIES)
