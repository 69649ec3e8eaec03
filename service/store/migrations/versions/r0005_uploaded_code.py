"""Attached files, a repository's network, and shards whose state is DBOS's alone."""

import sqlalchemy as sa
from alembic import op

revision = "0005"
down_revision = "0004"


def upgrade() -> None:
    op.add_column("documents", sa.Column("files", sa.JSON(none_as_null=True)))
    # Those that are registered already have had the network, and may need it.
    op.add_column(
        "repositories", sa.Column("network", sa.Boolean(), nullable=False, server_default=sa.true())
    )
    op.drop_index("shards_by_turn", "shards")
    with op.batch_alter_table("shards", table_kwargs={"sqlite_autoincrement": True}) as shards:
        for name in ("state", "pool", "worker_id", "lease", "starts"):
            shards.drop_column(name)
    op.create_index("shards_by_turn", "shards", ["turn"])
    op.create_index("shards_by_workflow", "shards", ["workflow_id"])
