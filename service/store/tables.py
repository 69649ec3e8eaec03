"""The tables. A change here needs a revision in `migrations/versions`; a test holds them equal."""

import sqlalchemy as sa
from sqlalchemy import Column

from .columns import Moment, Serial, Words

metadata = sa.MetaData()


def _job_id(primary_key: bool = False) -> Column[str]:
    job = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    return Column("job_id", Words, job, nullable=False, primary_key=primary_key)


# Narrow, so that lists and searches scan little: anything long is in `documents` or `cases`.
jobs = sa.Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", Words, nullable=False, unique=True),
    Column("state", Words, nullable=False),
    Column("verdict", Words),
    Column("name", Words, nullable=False),
    Column("model", Words, nullable=False),
    Column("reference", Words, nullable=False),
    Column("candidate", Words, nullable=False),
    Column("summary", Words),
    Column("margin", sa.Double),
    Column("module", Words),
    Column("cases_total", sa.Integer, nullable=False),
    Column("cases_done", sa.Integer, nullable=False),
    Column("history_key", Words, nullable=False),
    Column("repository", Words),
    Column("commit", Words),
    Column("branch", Words),
    Column("pull_request", sa.BigInteger),
    Column("submitter", Words),
    Column("created_at", Moment, nullable=False),
    Column("started_at", Moment),
    Column("finished_at", Moment),
    Column("source", sa.JSON(none_as_null=True)),
    Column("idempotency_key", Words, unique=True),
    Column("request_hash", Words),
    # Set on a job that only makes the reproduction of another's case. Lists leave it out.
    Column("parent_id", Words, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("parent_case", sa.Integer),
    sa.Index(
        "jobs_by_parent",
        "parent_id",
        "parent_case",
        unique=True,
        # Partial, or SQLite would take it for a quick way to the jobs that have no parent.
        sqlite_where=sa.text("parent_id IS NOT NULL"),
        postgresql_where=sa.text("parent_id IS NOT NULL"),
    ),
    sa.Index("jobs_by_state", "state", "verdict", "parent_id", "number"),
    sa.Index("jobs_by_verdict", "verdict", "number"),
    sa.Index("jobs_by_model", "model", "number"),
    sa.Index("jobs_by_history", "history_key", "number"),
    sa.Index("jobs_by_branch", "repository", "branch", "number"),
    sa.Index("jobs_by_pull_request", "repository", "pull_request"),
    sa.Index("jobs_by_commit", "commit"),
    sa.Index("jobs_by_finish", "finished_at"),
    sqlite_autoincrement=True,
)

documents = sa.Table(
    "documents",
    metadata,
    _job_id(primary_key=True),
    # As submitted, and with defaults filled in. Null until a job with a source is prepared.
    Column("specs", sa.JSON(none_as_null=True)),
    Column("resolved", sa.JSON(none_as_null=True)),
    Column("needs", Words, nullable=False),
    Column("environment", Words),
    # The report's JSON without its cases.
    Column("head", Words),
    # The upload that holds the reproduction which this job made.
    Column("bundle", Words),
)

cases = sa.Table(
    "cases",
    metadata,
    _job_id(primary_key=True),
    Column("index", sa.Integer, primary_key=True, autoincrement=False),
    Column("name", Words, nullable=False),
    Column("verdict", Words, nullable=False),
    Column("summary", Words, nullable=False),
    Column("margin", sa.Double),
    Column("module", Words),
    Column("parameters", sa.JSON, nullable=False),
    Column("seconds", sa.Double, nullable=False),
    # The case's JSON without its tensors, and those as a JSON list under zlib.
    Column("outline", Words, nullable=False),
    Column("tensors", sa.LargeBinary, nullable=False),
)

# The part of a job that one worker runs. A row exists only while there is work left in it.
shards = sa.Table(
    "shards",
    metadata,
    Column("id", Serial, primary_key=True),
    _job_id(),
    # Case indices; null for the shard that has yet to prepare its job.
    Column("cases", sa.JSON(none_as_null=True)),
    Column("needs", Words, nullable=False),
    # waiting (for a free slot), queued (with DBOS) or running.
    Column("state", Words, nullable=False),
    Column("turn", sa.Double, nullable=False),
    Column("pool", Words),
    Column("workflow_id", Words),
    Column("worker_id", Words),
    # New for each start. A write must present it, which shuts a displaced worker out.
    Column("lease", Words),
    Column("starts", sa.Integer, nullable=False),
    Column("stage", sa.JSON(none_as_null=True)),
    sa.Index("shards_by_job", "job_id"),
    sa.Index("shards_by_turn", "state", "needs", "turn"),
    sqlite_autoincrement=True,
)

#: The values that put a shard back in the waiting state, with no worker and no DBOS workflow.
WAITING = {"state": "waiting", "pool": None, "workflow_id": None, "worker_id": None, "lease": None}

logs = sa.Table(
    "logs",
    metadata,
    Column("id", Serial, primary_key=True),
    _job_id(),
    Column("size", sa.Integer, nullable=False),
    Column("text", Words, nullable=False),
    sa.Index("logs_by_job", "job_id", "id"),
)

workers = sa.Table(
    "workers",
    metadata,
    Column("id", Words, primary_key=True),
    Column("host", Words, nullable=False),
    Column("pool", Words, nullable=False),
    Column("offer", sa.JSON, nullable=False),
    Column("draining", sa.Boolean, nullable=False),
    Column("started_at", Moment, nullable=False),
    # Unix time by the database's clock.
    Column("heartbeat", sa.Double, nullable=False),
)

uploads = sa.Table(
    "uploads",
    metadata,
    Column("id", Words, primary_key=True),
    Column("name", Words, nullable=False),
    Column("size", sa.BigInteger, nullable=False),
    # Null until the last chunk is stored.
    Column("sha256", Words),
    Column("used_at", Moment, nullable=False),
)

upload_chunks = sa.Table(
    "upload_chunks",
    metadata,
    Column("upload_id", Words, sa.ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True),
    Column("number", sa.Integer, primary_key=True, autoincrement=False),
    Column("content", sa.LargeBinary, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    Column("digest", Words, primary_key=True),
    Column("name", Words, nullable=False),
    Column("scope", Words, nullable=False),
    Column("created_at", Moment, nullable=False),
    Column("revoked_at", Moment),
)

sessions = sa.Table(
    "sessions",
    metadata,
    Column("digest", Words, primary_key=True),
    Column("token", Words, sa.ForeignKey("tokens.digest", ondelete="CASCADE"), nullable=False),
    Column("expires_at", Moment, nullable=False),
)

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

# The URLs to notify when a job ends. `site` is the service's address, for the link to the job.
callbacks = sa.Table(
    "callbacks",
    metadata,
    _job_id(primary_key=True),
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
