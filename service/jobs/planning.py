"""Splits a job into shards, and computes the columns that job lists show."""

import hashlib
import json
import math
import time
from collections.abc import Iterable, Sequence
from typing import Any

import sqlalchemy as sa

from parity.spec.cases import Case
from parity.spec.schema import Side, Spec

from ..store.tables import shards
from .needs import Needs

# A shard costs about 0.1 s for its fork and its commits. Eight small cases make that worthwhile.
MIN_SHARD_CASES = 8
_FIRST_KEYS = {
    *("schema_version", "name", "model", "config", "pretrained", "size", "inputs", "data"),
    *("reference", "candidate", "dtype", "device", "mode", "checks", "tolerance", "probes"),
    *("diagnose", "seed", "matrix", "python", "options", "environment", "bundle", "weights"),
    "optimizer",
}


def split(cases: Sequence[Case]) -> list[list[Case]]:
    """Cases that share a reference stay together; those for different devices are kept apart."""
    groups: dict[tuple[int, tuple[str, str]], list[Case]] = {}
    for case in cases:
        groups.setdefault((case.group, case.devices), []).append(case)
    # Long shards delay other jobs and short ones add overhead. The square root balances the two.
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
    """A part that is None makes a shard that first fetches the job's specs."""
    common = {"job_id": job_id, "turn": time.time()}
    if parts:
        connection.execute(shards.insert(), [common | shard_columns(needs, p) for p in parts])


def shard_columns(needs: Needs, part: Sequence[Case] | None) -> dict[str, Any]:
    if part is None:
        return {"cases": None, "needs": needs.model_dump_json()}
    return {"cases": [c.index for c in part], "needs": needs.with_cases(part).model_dump_json()}


def describe_job(specs: Sequence[Spec], cases: Sequence[Case]) -> dict[str, Any]:
    models = list(dict.fromkeys(case.spec.model_name for case in cases))
    traits = [case.spec.dtype for case in cases] + [name for case in cases for name in case.checks]
    return {
        "models": "\n".join(["", *models, ""]) if models[1:] else None,
        "traits": ", ".join(dict.fromkeys(traits)),
        "name": short_list(spec.name or spec.model_name for spec in specs),
        "model": short_list(models),
        "reference": short_list(case.reference.label for case in cases),
        "candidate": short_list(case.candidate.label for case in cases),
        "cases_total": len(cases),
    }


def history_key(specs: Sequence[Spec], repository: str | None) -> str:
    """Groups the runs of one spec: by name, which survives edits, or else by contents."""
    return digest([repository, *(spec.name or _contents(spec) for spec in specs)])[:16]


def _contents(part: Spec | Side) -> dict[str, Any]:
    """A key that spec format 1 first lacked counts only where it is used, so that an upgrade
    does not start every history anew. Nor does accepting a difference."""
    contents = part.model_dump(mode="json", exclude={"reference", "candidate"})
    for key, field in type(part).model_fields.items():
        value = getattr(part, key)
        if key == "accepted" or (
            key not in _FIRST_KEYS and value == field.get_default(call_default_factory=True)
        ):
            del contents[key]
        elif isinstance(value, Side):
            contents[key] = _contents(value)
        elif key == "candidate":
            contents[key] = [_contents(side) for side in value]
    return contents


def digest(data: object) -> str:
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()


def short_list(names: Iterable[str]) -> str:
    distinct = list(dict.fromkeys(names))
    more = f" and {len(distinct) - 3} more" if len(distinct) > 3 else ""
    return ", ".join(distinct[:3]) + more
