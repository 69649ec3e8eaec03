"""Stage 2: running one side on one example, in its own dtype or in true float64."""
