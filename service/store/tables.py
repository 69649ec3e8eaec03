"""The tables. A change here needs a revision in `migrations/versions`; a test checks that."""

import sqlalchemy as sa
from sqlalchemy import Column

from .columns import SafeText, Serial, UtcTime

metadata = sa.MetaData()


def _job_id(primary_key: bool = False) -> Column[str]:
    job = sa.ForeignKey("jobs.id", ondelete="CASCADE")
    return Column("job_id", SafeText, job, nullable=False, primary_key=primary_key)


def _job_number() -> Column[int]:
    job = sa.ForeignKey("jobs.number", ondelete="CASCADE")
    return Column("number", Serial, job, primary_key=True, autoincrement=False)


# Short columns only, to keep lists and searches fast. Long values go in `documents` or `cases`.
jobs = sa.Table(
    "jobs",
    metadata,
    Column("number", Serial, primary_key=True),
    Column("id", SafeText, nullable=False, unique=True),
    Column("state", SafeText, nullable=False),
    Column("verdict", SafeText),
    Column("name", SafeText, nullable=False),
    Column("model", SafeText, nullable=False),
    Column("reference", SafeText, nullable=False),
    Column("candidate", SafeText, nullable=False),
    Column("summary", SafeText),
    Column("margin", sa.Double),
    Column("module", SafeText),
    Column("cases_total", sa.Integer, nullable=False),
    Column("cases_done", sa.Integer, nullable=False),
    Column("history_key", SafeText, nullable=False),
    Column("repository", SafeText),
    Column("commit", SafeText),
    Column("branch", SafeText),
    Column("pull_request", sa.BigInteger),
    Column("submitter", SafeText),
    Column("created_at", UtcTime, nullable=False),
    Column("started_at", UtcTime),
    Column("finished_at", UtcTime),
    Column("source", sa.JSON(none_as_null=True)),
    Column("idempotency_key", SafeText, unique=True),
    Column("request_hash", SafeText),
    # Set on a job that only makes the reproduction of another's case. Lists leave it out.
    Column("parent_id", SafeText, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("parent_case", sa.Integer),
    # If it has several models, each of them between two line breaks.
    Column("models", SafeText),
    Column("traits", SafeText),
    # What a search reads, in folded case. Null until the job is in the tables of history.
    Column("words", SafeText),
    sa.Index(
        "jobs_to_index",
        "number",
        sqlite_where=sa.text("words IS NULL"),
        postgresql_where=sa.text("words IS NULL"),
    ),
    sa.Index(
        "jobs_by_parent",
        "parent_id",
        "parent_case",
        unique=True,
        # A partial index, or SQLite would wrongly choose it for finding the jobs with no parent.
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
    # The specs as submitted, and with defaults. Null until a webhook's job has fetched them.
    Column("specs", sa.JSON(none_as_null=True)),
    Column("resolved", sa.JSON(none_as_null=True)),
    Column("needs", SafeText, nullable=False),
    Column("environment", SafeText),
    # The report's JSON without its cases.
    Column("head", SafeText),
    # The upload that holds the reproduction which this job made.
    Column("bundle", SafeText),
    # The uploads that were attached to the specs, by each file's path.
    Column("files", sa.JSON(none_as_null=True)),
)

cases = sa.Table(
    "cases",
    metadata,
    _job_id(primary_key=True),
    Column("index", sa.Integer, primary_key=True, autoincrement=False),
    Column("name", SafeText, nullable=False),
    Column("verdict", SafeText, nullable=False),
    Column("summary", SafeText, nullable=False),
    Column("margin", sa.Double),
    Column("module", SafeText),
    Column("parameters", sa.JSON, nullable=False),
    Column("seconds", sa.Double, nullable=False),
    # The case's JSON without its tensors, and the tensors as a zlib-compressed JSON list.
    Column("outline", SafeText, nullable=False),
    Column("tensors", sa.LargeBinary, nullable=False),
)

# One spec's part of a job. This table and the next four belong to `jobs/history`.
spec_runs = sa.Table(
    "spec_runs",
    metadata,
    _job_number(),
    Column("history_key", SafeText, primary_key=True),
    Column("position", sa.Integer, nullable=False),
    # Empty for a job without one.
    Column("branch", SafeText, nullable=False),
    Column("verdict", SafeText),
    Column("margin", sa.Double),
    Column("cases", sa.Integer, nullable=False),
    *(Column(n, SafeText, nullable=False) for n in ("name", "model", "reference", "candidate")),
    # Null if the spec is the whole job, whose own words then count.
    Column("words", SafeText),
    sa.Index("spec_runs_by_history", "history_key", "number"),
    sa.Index("spec_runs_by_branch", "history_key", "branch", "number"),
)

# The cases of jobs that have ended. `Result` explains the columns.
results = sa.Table(
    "results",
    metadata,
    _job_number(),
    Column("case", sa.Integer, primary_key=True, autoincrement=False),
    *(Column(n, SafeText, nullable=False) for n in ("history_key", "key", "variant", "verdict")),
    Column("module", SafeText),
    Column("margin", sa.Double),
    *(Column(n, SafeText, nullable=False) for n in ("setup", "tolerance", "searched", "accepted")),
    sa.Index("results_by_history", "history_key", "number", "key", "verdict"),
)

commits = sa.Table(
    "commits",
    metadata,
    # In lower case; empty for jobs without one.
    Column("repository", SafeText, primary_key=True),
    Column("commit", SafeText, primary_key=True),
    # With spaces between them.
    Column("parents", SafeText, nullable=False),
    Column("witness", sa.Integer, nullable=False),
    sa.Index("commits_by_witness", "repository", "witness"),
)

standings = sa.Table(
    "standings",
    metadata,
    Column("history_key", SafeText, primary_key=True),
    # Sorts specs by their newest job, and then as they stand in it.
    Column("place", sa.BigInteger, nullable=False),
    Column("repository", SafeText, nullable=False),
    # The job that shows the verdict.
    Column("number", sa.BigInteger, nullable=False),
    Column("verdict", SafeText),
    Column("doubt", SafeText),
    Column("troubled", sa.Boolean, nullable=False),
    # If so, no order of commits can change it.
    Column("always_passed", sa.Boolean, nullable=False),
    # Differs each time that it is worked out.
    Column("revision", sa.BigInteger, nullable=False),
    sa.Index("standings_by_place", "place"),
    sa.Index("standings_by_trouble", "troubled", "place"),
    sa.Index("standings_by_repository", "repository", "always_passed"),
)

stale_standings = sa.Table(
    "stale_standings",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("history_key", SafeText, nullable=False),
    sa.Index("stale_standings_by_history", "history_key"),
    sqlite_autoincrement=True,
)

# Webhooks' jobs that have just ended, and so may change what later commits' statuses should say.
stale_statuses = sa.Table("stale_statuses", metadata, _job_id(primary_key=True))

# A shard is the part of a job that one worker runs. Its row is deleted when it is finished.
shards = sa.Table(
    "shards",
    metadata,
    Column("id", Serial, primary_key=True),
    _job_id(),
    # Case indices. Null if this shard must first fetch the job's specs.
    Column("cases", sa.JSON(none_as_null=True)),
    Column("needs", SafeText, nullable=False),
    Column("turn", sa.Double, nullable=False),
    # Null until it has a pool. From then on, DBOS has its state: see `workflows.py`.
    Column("workflow_id", SafeText),
    Column("stage", sa.JSON(none_as_null=True)),
    sa.Index("shards_by_job", "job_id"),
    sa.Index("shards_by_turn", "turn"),
    sa.Index("shards_by_workflow", "workflow_id"),
    sqlite_autoincrement=True,
)

logs = sa.Table(
    "logs",
    metadata,
    Column("id", Serial, primary_key=True),
    _job_id(),
    Column("size", sa.Integer, nullable=False),
    Column("text", SafeText, nullable=False),
    sa.Index("logs_by_job", "job_id", "id"),
)

workers = sa.Table(
    "workers",
    metadata,
    Column("id", SafeText, primary_key=True),
    Column("host", SafeText, nullable=False),
    Column("pool", SafeText, nullable=False),
    Column("offer", sa.JSON, nullable=False),
    Column("draining", sa.Boolean, nullable=False),
    Column("started_at", UtcTime, nullable=False),
    # Unix time by the database's clock.
    Column("heartbeat", sa.Double, nullable=False),
)

uploads = sa.Table(
    "uploads",
    metadata,
    Column("id", SafeText, primary_key=True),
    Column("name", SafeText, nullable=False),
    Column("size", sa.BigInteger, nullable=False),
    # Null until the last chunk is stored.
    Column("sha256", SafeText),
    Column("used_at", UtcTime, nullable=False),
)

upload_chunks = sa.Table(
    "upload_chunks",
    metadata,
    Column(
        "upload_id", SafeText, sa.ForeignKey("uploads.id", ondelete="CASCADE"), primary_key=True
    ),
    Column("number", sa.Integer, primary_key=True, autoincrement=False),
    Column("content", sa.LargeBinary, nullable=False),
)

tokens = sa.Table(
    "tokens",
    metadata,
    Column("digest", SafeText, primary_key=True),
    Column("name", SafeText, nullable=False),
    Column("scope", SafeText, nullable=False),
    Column("created_at", UtcTime, nullable=False),
    Column("revoked_at", UtcTime),
)

sessions = sa.Table(
    "sessions",
    metadata,
    Column("digest", SafeText, primary_key=True),
    Column("token", SafeText, sa.ForeignKey("tokens.digest", ondelete="CASCADE"), nullable=False),
    Column("expires_at", UtcTime, nullable=False),
)

repositories = sa.Table(
    "repositories",
    metadata,
    # The name in lower case, since forges ignore its case.
    Column("key", SafeText, primary_key=True),
    Column("name", SafeText, nullable=False),
    Column("forge", SafeText, nullable=False),
    Column("clone_url", SafeText, nullable=False),
    Column("api_url", SafeText, nullable=False),
    # Both are encrypted: see `vault.py`.
    Column("token", SafeText, nullable=False),
    Column("secret", SafeText),
    Column("spec", SafeText, nullable=False),
    Column("context", SafeText, nullable=False),
    Column("labels", sa.JSON, nullable=False),
    Column("callback", SafeText),
    Column("app_id", SafeText),
    Column("network", sa.Boolean, nullable=False, server_default=sa.false()),
)

# The newest commit that each pull request is known to have.
pull_requests = sa.Table(
    "pull_requests",
    metadata,
    Column(
        "repository",
        SafeText,
        sa.ForeignKey("repositories.key", ondelete="CASCADE"),
        primary_key=True,
    ),
    Column("number", sa.BigInteger, primary_key=True, autoincrement=False),
    Column("source", sa.JSON, nullable=False),
    # Set while that commit waits for approval.
    Column("held_since", UtcTime),
)

deliveries = sa.Table(
    "deliveries",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("forge", SafeText, nullable=False),
    Column("event", SafeText, nullable=False),
    Column("forge_id", SafeText),
    Column("repository", SafeText),
    # The payload's hash, if it named a commit to test. It detects repeats; `forge_id` is unsigned.
    Column("digest", SafeText),
    Column("source", sa.JSON(none_as_null=True)),
    Column("outcome", SafeText, nullable=False),
    Column("detail", SafeText, nullable=False),
    Column("job_id", SafeText, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("received_at", UtcTime, nullable=False),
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
    Column("url", SafeText, primary_key=True),
    Column("site", SafeText, nullable=False),
)

messages = sa.Table(
    "messages",
    metadata,
    Column("id", Serial, primary_key=True),
    Column("kind", SafeText, nullable=False),
    Column("job_id", SafeText, sa.ForeignKey("jobs.id", ondelete="CASCADE")),
    Column("title", SafeText, nullable=False),
    # Messages with one subject go out in order, and a later one replaces an earlier one.
    Column("subject", SafeText, nullable=False),
    # Messages with one destination share a rate limit.
    Column("destination", SafeText, nullable=False),
    # A callback's URL, or a status's path in the API of its repository's forge.
    Column("address", SafeText, nullable=False),
    Column("repository", SafeText),
    Column("body", SafeText, nullable=False),
    Column("state", SafeText, nullable=False),
    Column("tries", sa.Integer, nullable=False),
    Column("created_at", UtcTime, nullable=False),
    Column("due_at", UtcTime, nullable=False),
    Column("leased_until", UtcTime),
    # Set on the message whose reply asked for a pause. It pauses the whole destination.
    Column("paused_until", UtcTime),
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
    Column("at", UtcTime, nullable=False),
    Column("status", sa.Integer),
    Column("reply", SafeText, nullable=False),
    Column("seconds", sa.Double, nullable=False),
    sa.Index("attempts_by_message", "message_id"),
)
