"""History by case and commit. `index_older_jobs` fills the tables from the jobs that are stored."""

import sqlalchemy as sa
from alembic import op

revision = "0007"
down_revision = "0006"

_SERIAL = sa.BigInteger().with_variant(sa.Integer(), "sqlite")


def _number() -> sa.Column[int]:
    job = sa.ForeignKey("jobs.number", ondelete="CASCADE")
    return sa.Column("number", _SERIAL, job, primary_key=True, autoincrement=False)


def _texts(*names: str) -> list[sa.Column[str]]:
    return [sa.Column(name, sa.Text(), nullable=False) for name in names]


def upgrade() -> None:
    op.add_column("jobs", sa.Column("words", sa.Text()))
    unindexed = sa.text("words IS NULL")
    op.create_index(
        "jobs_to_index", "jobs", ["number"], sqlite_where=unindexed, postgresql_where=unindexed
    )
    op.create_table(
        "spec_runs",
        _number(),
        sa.Column("history_key", sa.Text(), primary_key=True),
        sa.Column("position", sa.Integer(), nullable=False),
        *_texts("branch"),
        sa.Column("verdict", sa.Text()),
        sa.Column("margin", sa.Double()),
        sa.Column("cases", sa.Integer(), nullable=False),
        *_texts("name", "model", "reference", "candidate"),
        sa.Column("words", sa.Text()),
    )
    op.create_index("spec_runs_by_history", "spec_runs", ["history_key", "number"])
    op.create_index("spec_runs_by_branch", "spec_runs", ["history_key", "branch", "number"])
    op.create_table(
        "results",
        _number(),
        sa.Column("case", sa.Integer(), primary_key=True, autoincrement=False),
        *_texts("history_key", "key", "variant", "verdict"),
        sa.Column("module", sa.Text()),
        sa.Column("margin", sa.Double()),
        *_texts("setup", "tolerance", "searched", "accepted"),
    )
    op.create_index("results_by_history", "results", ["history_key", "number", "key", "verdict"])
    op.create_table(
        "commits",
        sa.Column("repository", sa.Text(), primary_key=True),
        sa.Column("commit", sa.Text(), primary_key=True),
        *_texts("parents"),
        sa.Column("witness", sa.Integer(), nullable=False),
    )
    op.create_index("commits_by_witness", "commits", ["repository", "witness"])
    op.create_table(
        "standings",
        sa.Column("history_key", sa.Text(), primary_key=True),
        sa.Column("place", sa.BigInteger(), nullable=False),
        *_texts("repository"),
        sa.Column("number", sa.BigInteger(), nullable=False),
        sa.Column("verdict", sa.Text()),
        sa.Column("doubt", sa.Text()),
        sa.Column("troubled", sa.Boolean(), nullable=False),
        sa.Column("always_passed", sa.Boolean(), nullable=False),
        sa.Column("revision", sa.BigInteger(), nullable=False),
    )
    op.create_index("standings_by_place", "standings", ["place"])
    op.create_index("standings_by_trouble", "standings", ["troubled", "place"])
    op.create_index("standings_by_repository", "standings", ["repository", "always_passed"])
    op.create_table(
        "stale_standings",
        sa.Column("id", _SERIAL, primary_key=True),
        *_texts("history_key"),
        sqlite_autoincrement=True,
    )
    op.create_index("stale_standings_by_history", "stale_standings", ["history_key"])
    op.create_table(
        "stale_statuses",
        sa.Column(
            "job_id", sa.Text(), sa.ForeignKey("jobs.id", ondelete="CASCADE"), primary_key=True
        ),
    )
