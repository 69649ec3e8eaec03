"""Stage 1: from what a user wrote to validated specs, and from those to cases. Needs no torch."""
