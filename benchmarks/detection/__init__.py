"""The detection benchmark: planted faults and sound rewrites, judged by parity and its peers."""
