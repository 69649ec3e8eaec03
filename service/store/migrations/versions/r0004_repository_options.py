"""A repository's GitHub App."""

import sqlalchemy as sa
from alembic import op

revision = "0004"
down_revision = "0003"


def upgrade() -> None:
    op.add_column("repositories", sa.Column("app_id", sa.Text()))
