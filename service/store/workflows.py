"""DBOS's record of a shard's workflow, which is the only record of who runs it and how often.

It is read with SQL and not through DBOS, so that it is part of our own transactions. The table is
not a public interface, so pyproject.toml pins DBOS's exact version.
"""

from dataclasses import dataclass
from typing import Any

import sqlalchemy as sa

from .tables import shards

WORKFLOW = "run_shard"
# DBOS ties a workflow to a version, which by default changes with the source and would strand jobs
# at each upgrade. This workflow is one step that reads its work from our tables, so it is fixed.
WORKFLOW_VERSION = "1"
_QUEUED, _RUNNING = "ENQUEUED", "PENDING"


@dataclass(frozen=True)
class Assignment:
    """A shard that DBOS has queued or is running."""

    shard_id: int
    job_id: str
    workflow_id: str
    pool: str
    #: None while it is queued.
    worker_id: str | None
    #: How often DBOS has started it.
    starts: int


def _table(connection: sa.Connection) -> sa.TableClause:
    names = "workflow_uuid", "status", "queue_name", "executor_id", "recovery_attempts"
    schema = None if connection.dialect.name == "sqlite" else "dbos"
    return sa.table("workflow_status", *map(sa.column, names), schema=schema)


def assignments(connection: sa.Connection, *where: sa.ColumnElement[bool]) -> list[Assignment]:
    given = [shards.c.workflow_id.is_not(None), *where]
    # The first worker makes DBOS's tables, and until then no shard has a workflow.
    if connection.scalar(sa.select(shards.c.id).where(*given).limit(1)) is None:
        return []
    workflows = _table(connection).c
    columns: list[Any] = [
        *(shards.c.id, shards.c.job_id, shards.c.workflow_id, workflows.queue_name),
        sa.case((workflows.status == _RUNNING, workflows.executor_id)),
        workflows.recovery_attempts,
    ]
    active = (
        workflows.workflow_uuid == shards.c.workflow_id,
        workflows.status.in_([_QUEUED, _RUNNING]),
    )
    return [
        Assignment(*row) for row in connection.execute(sa.select(*columns).where(*given, *active))
    ]


def move_to_pool(connection: sa.Connection, workflow_id: str, pool: str) -> None:
    """DBOS's own way to do this would forget how often it has been started."""
    workflows = _table(connection)
    queued = workflows.c.workflow_uuid == workflow_id, workflows.c.status == _QUEUED
    connection.execute(workflows.update().where(*queued).values(queue_name=pool))
