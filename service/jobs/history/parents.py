"""Stores commits' parents, and reads a repository's as a `Graph`."""

from collections.abc import Collection
from enum import IntEnum

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite

from ...store.tables import commits, stale_standings, standings
from .graph import Graph, Parents

_KEPT_GRAPHS = 32
_graphs: dict[tuple[sa.Engine, str], tuple[object, Graph]] = {}


class Witness(IntEnum):
    """Who told of a commit's parents. A higher one overrules a lower one."""

    #: Where the branch was before: no parent if it brought several commits, or was forced.
    PUSH = 1
    CLIENT = 2
    CLONE = 3


def repository_key(repository: str | None) -> str:
    return (repository or "").lower()


def store_parents(
    connection: sa.Connection, repository: str | None, parents: Parents, witness: Witness
) -> None:
    key = repository_key(repository)
    known = witnessed(connection, key, parents, witness)
    # Sorted, so that two transactions lock their rows in one order.
    rows = [
        {"repository": key, "commit": commit, "parents": " ".join(own), "witness": witness}
        for commit, own in sorted(parents.items())
        if own and commit not in known
    ]
    if not rows:
        return
    insert = (sqlite if connection.dialect.name == "sqlite" else postgresql).insert(commits)
    overruling = insert.on_conflict_do_update(
        index_elements=["repository", "commit"],
        set_={"parents": insert.excluded.parents, "witness": insert.excluded.witness},
        where=commits.c.witness < insert.excluded.witness,
    )
    connection.execute(overruling, rows)
    affected = sa.select(standings.c.history_key).where(
        standings.c.repository == key, standings.c.always_passed.is_(False)
    )
    connection.execute(stale_standings.insert().from_select(["history_key"], affected))


def witnessed(
    connection: sa.Connection, repository: str, among: Collection[str], least: Witness
) -> set[str]:
    query = sa.select(commits.c.commit).where(
        commits.c.repository == repository_key(repository),
        commits.c.commit.in_(list(among)),
        commits.c.witness >= least,
    )
    return set(connection.scalars(query))


def read_graph(connection: sa.Connection, repository: str | None) -> Graph:
    key = repository_key(repository)
    own = commits.c.repository == key
    # Rows are only added or overruled, and either raises this sum.
    version = connection.scalar(sa.select(sa.func.sum(commits.c.witness)).where(own))
    kept = _graphs.get((connection.engine, key))
    if kept is None or kept[0] != version:
        rows = connection.execute(sa.select(commits.c.commit, commits.c.parents).where(own))
        kept = version, Graph({commit: parents.split() for commit, parents in rows})
        if len(_graphs) >= _KEPT_GRAPHS:
            _graphs.clear()
        _graphs[connection.engine, key] = kept
    return kept[1]
