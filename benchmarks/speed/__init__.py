"""parity beside the script that a user would write instead. See docs/measurements.md."""
