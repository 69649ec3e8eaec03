"""Trained models, real libraries and one-dtype kernels: the cases that users bring."""
