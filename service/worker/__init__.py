"""A worker: takes shards from its pool's queue, runs them, and helps to look after the rest."""
