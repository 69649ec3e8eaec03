"""Runs a side in another process: of another Python environment, or of code that is not trusted.

Requests are pickled functions, which that process runs. Its replies are only JSON and the bytes of
tensors, so it cannot run anything here.
"""
