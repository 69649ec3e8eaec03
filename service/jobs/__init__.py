"""Jobs in the database: submitting, splitting into shards, routing, finishing and expiring."""
