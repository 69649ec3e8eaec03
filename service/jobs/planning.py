"""Cuts a job into shards, and words the columns that lists show."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from parity.spec.cases import Case
from parity.spec.schema import Spec

from ..store.tables import shards
from .needs import Needs

# A shard costs about 0.1 s, for a cold fork and its commits, which eight small cases outweigh.
MIN_SHARD_CASES = 8


def split(cases: Sequence[Case]) -> list[list[Case]]:
    """Cases that share a reference stay together; those for different devices are kept apart."""
    groups: dict[tuple[int, tuple[str, str]], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.group, case.devices), []).append(case)
    # The square root keeps both small: a sweep's overhead, and the wait of a job behind one shard.
    length = max(MIN_SHARD_CASES, math.isqrt(2 * len(cases)))
    parts: list[list[Case]] = []
    filling: dict[tuple[str, str], list[Case]] = {}
    for (_, devices), group in groups.items():
        if devices not in filling or len(filling[devices]) >= length:
            filling[devices] = []
            parts.append(filling[devices])
        filling[devices] += group
    return parts


def add_shards(
    connection: sa.Connection, job_id: str, needs: Needs, parts: Sequence[Sequence[Case] | None]
) -> None:
    """A part of None is the shard that prepares its job."""
    common = {"job_id": job_id, "state": "waiting", "turn": time.time(), "starts": 0}
    if parts:
        connection.execute(shards.insert(), [common | shard_columns(needs, p) for p in parts])


def shard_columns(needs: Needs, part: Sequence[Case] | None) -> dict[str, Any]:
    if part is None:
        return {"cases": None, "needs": needs.model_dump_json()}
    return {"cases": [c.index for c in part], "needs": needs.with_cases(part).model_dump_json()}


def describe_job(specs: Sequence[Spec], cases: Sequence[Case]) -> dict[str, Any]:
    return {
        "name": _few(spec.name or spec.model_name for spec in specs),
        "model": _few(case.spec.model_name for case in cases),
        "reference": _few(case.reference.label for case in cases),
        "candidate": _few(case.candidate.label for case in cases),
        "cases_total": len(cases),
    }


def history_key(specs: Sequence[Spec], repository: str | None) -> str:
    """A named spec keeps its history when it is edited; an unnamed one is its contents."""
    return digest([repository, *(spec.name or spec.model_dump(mode="json") for spec in specs)])[:16]


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def _few(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more
