"""Takes the network from repositories that got it from revision 0005, without asking for it."""

import json
import logging

import sqlalchemy as sa
from alembic import op

revision = "0006"
down_revision = "0005"

_repositories = sa.table("repositories", sa.column("name"), sa.column("network", sa.Boolean))
_FIRST_JOBS_NEEDS = "SELECT needs FROM documents JOIN jobs ON id = job_id WHERE number = 1"


def upgrade() -> None:
    connection = op.get_bind()
    having = sa.select(_repositories.c.name).where(_repositories.c.network)
    names = sorted(connection.scalars(having))
    # To change the default, SQLite would make the table anew, and so delete its pull requests.
    op.drop_column("repositories", "network")
    op.add_column(
        "repositories",
        sa.Column("network", sa.Boolean(), nullable=False, server_default=sa.false()),
    )
    # No row says who asked. But if even the first job is from after 0005, which brought `uploads`,
    # then the service came into use with --network there to be asked for.
    if "uploads" in json.loads(connection.scalar(sa.text(_FIRST_JOBS_NEEDS)) or "{}"):
        asked = _repositories.update().where(_repositories.c.name.in_(names))
        connection.execute(asked.values(network=True))
    elif names:
        logging.getLogger("parity").warning(
            "The jobs of these repositories no longer have the network: %s. If one needs it, add "
            "it again with `parity repo add --network`.",
            ", ".join(names),
        )
