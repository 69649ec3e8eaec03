"""From what a user wrote to validated specs, and from those to cases. Needs no torch."""
