"""A job's life in the store: submitted, cut into shards, routed, recorded, read and expired."""
