"""Replays a reference from the bundle that `parity record` wrote."""
