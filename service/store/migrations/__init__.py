"""Alembic revisions. Every process applies them when it starts."""
