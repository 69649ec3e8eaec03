"""A side that is an inference server."""
