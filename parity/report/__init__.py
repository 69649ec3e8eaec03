"""Stage 5: the one versioned document behind every view. Needs no torch."""
