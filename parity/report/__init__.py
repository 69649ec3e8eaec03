"""The versioned report behind every view, and all of its wording. Needs no torch."""
