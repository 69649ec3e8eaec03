"""Runs a side in ONNX Runtime, whose packages are an extra."""
