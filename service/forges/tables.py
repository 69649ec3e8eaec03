"""The forges' tables."""

import sqlalchemy as sa
from sqlalchemy import Column

from ..store.columns import Moment, Serial, Words
from ..store.tables import metadata

repositories = sa.Table(
    "repositories",
    metadata,
    # The name in lower case, since forges ignore its case.
    Column("key", Words, primary_key=True),
    Column("name", Words, nullable=False),
    Column("forge", Words, nullable=False),
    Column("clone_url", Words, nullable=False),
    Column("api_url", Words, nullable=False),
    Column("token", Words, nullable=False),
    Column("secret", Words),
    Column("spec", Words, nullable=False),
    Column("context", Words, nullable=False),
    Column("labels", sa.JSON, nullable=False),
    Column("callback", Words),
)

# The newest commit that each pull request is known to have.
pull_requests = sa.Table(
    "pull_requests",
    metadata,
    Column(
        "repository", Words, sa.ForeignKey("repositories.key", ondelete="CASCADE"), primary_key=True
    ),
    Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    Column("source", sa.JSON, nullable=False),
    # Set while that commit waits for approval.
    Column("held_since", Moment),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("forge", Words, nullable=False),
    Column("event", Words, nullable=False),
    Column("forge_id", Words),
    Column("repository", Words),
    # Of the payload, if it named a commit to test. The forge's own id for it is not signed.
    Column("digest", Words),
    Column("source", sa.JSON(none_as_null=True)),
    Column("outcome", Words, nullable=False),
    Column("detail", Words, nullable=False),
    Column("job_id", Words, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("received_at", Moment, nullable=False),
    sa.Index("deliveries_by_digest", "digest"),
    sa.Index("deliveries_by_outcome", "outcome"),
    sa.Index("deliveries_by_job", "job_id"),
    sqlite_autoincrement=True,
)

callbacks = sa.Table(
    "callbacks",
    metadata,
    Column("job_id", Words, sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True),
    Column("url", Words, primary_key=True),
    Column("site", Words, nullable=False),
)

messages = sa.Table(
    "messages",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("kind", Words, nullable=False),
    Column("job_id", Words, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("title", Words, nullable=False),
    # Messages with one subject go out in order, and a later one replaces an earlier one.
    Column("subject", Words, nullable=False),
    # Messages with one destination share a rate limit.
    Column("destination", Words, nullable=False),
    # A callback's URL, or a status's path in the API of its repository's forge.
    Column("address", Words, nullable=False),
    Column("repository", Words),
    Column("body", Words, nullable=False),
    Column("state", Words, nullable=False),
    Column("tries", sa.Integer, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("due_at", Moment, nullable=False),
    Column("leased_until", Moment),
    # Set on the message whose reply asked for a pause; it holds for the whole destination.
    Column("paused_until", Moment),
    sa.Index("messages_by_state", "state", "kind", "id"),
    sa.Index("messages_by_subject", "subject", "id"),
    sa.Index("messages_by_job", "job_id"),
    sa.Index("messages_by_pause", "paused_until"),
    sqlite_autoincrement=True,
)

attempts = sa.Table(
    "attempts",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("message_id", Serial, sa.ForeignKey("messages.id", ondelete="CASCADE"), nullable=False),
    Column("at", Moment, nullable=False),
    Column("status", sa.Integer),
    Column("reply", Words, nullable=False),
    Column("seconds", sa.Double, nullable=False),
    sa.Index("attempts_by_message", "message_id"),
)
