"""Outgoing messages: the outbox, the sender that empties it, and callbacks."""
