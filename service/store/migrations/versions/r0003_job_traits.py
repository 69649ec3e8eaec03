"""What lists show and search of a job's specs: every model, the dtypes and the checks."""

from typing import Any

import sqlalchemy as sa
from alembic import op

revision = "0003"
down_revision = "0002"

_AT_ONCE = 1000
_jobs = sa.table("jobs", sa.column("id"), sa.column("models"), sa.column("traits"))
_documents = sa.table("documents", sa.column("job_id"), sa.column("resolved", sa.JSON))


def upgrade() -> None:
    op.add_column("jobs", sa.Column("models", sa.Text()))
    op.add_column("jobs", sa.Column("traits", sa.Text()))
    connection, last = op.get_bind(), ""
    query = _documents.select().order_by(_documents.c.job_id).limit(_AT_ONCE)
    update = _jobs.update().where(_jobs.c.id == sa.bindparam("job"))
    while rows := connection.execute(query.where(_documents.c.job_id > last)).all():
        connection.execute(update, [{"job": job, **_columns(specs)} for job, specs in rows])
        last = rows[-1].job_id


def _columns(resolved: Any) -> dict[str, str | None]:
    specs = resolved if isinstance(resolved, list) else [resolved or {}]

    def words(key: str) -> list[str]:
        values = (v for s in specs for v in s.get("matrix", {}).get(key, [s.get(key)]))
        # A check with settings is a mapping from its name.
        items = (each for v in values for each in (v if isinstance(v, list) else [v]))
        names = (
            name for i in items for name in (i if key == "checks" and isinstance(i, dict) else [i])
        )
        return list(dict.fromkeys(name for name in names if isinstance(name, str)))

    models = words("model")
    return {
        "models": "\n".join(["", *models, ""]) if models[1:] else None,
        "traits": ", ".join([*words("dtype"), *words("checks")]) or None,
    }
