"""The HTTP API. Routes are thin: the work is in `jobs` and `store`."""
