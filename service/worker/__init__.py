"""Running jobs on this machine: as a worker that takes shards from a queue, or one job locally."""
