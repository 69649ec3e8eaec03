"""From tensors to a verdict on each. Nothing here runs a model or words a result."""
