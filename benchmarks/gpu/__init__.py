"""`make gpu-check`: everything that only a GPU can show, or its stand-in on a CPU."""
