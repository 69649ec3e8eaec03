"""The check of an inference server, which `check.py` runs."""
