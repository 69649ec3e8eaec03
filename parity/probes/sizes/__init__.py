"""Other sizes for an unknown module: which axes are free, how to resize them, and what to try."""
