"""Tests on a simulated accelerator. Those in `on_device` run in a process that has loaded it."""
