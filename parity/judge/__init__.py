"""Stage 3: from tensors to verdicts. Nothing here runs a model."""
