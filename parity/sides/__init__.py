"""Ways to run one side of a comparison. `runner.py` has the interface that they share."""
