"""Reading jobs. Each function parses only as much of a report as its caller asks for."""

import unicodedata
import zlib
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import sqlalchemy as sa
from pydantic import Field

from parity.core.errors import shown
from parity.report.base import Verdict
from parity.report.schema import CaseReport

from ..context import Service
from ..errors import ApiError
from ..store.records import CaseRow, Job, State, Tags
from ..store.tables import cases, documents, jobs, logs, spec_runs
from .needs import Needs
from .routing import read_needs

Condition = sa.ColumnElement[bool]
#: Leaves out the jobs that only make another job's reproduction.
_LISTED = jobs.c.parent_id.is_(None)


class JobFilter(Tags):
    state: State | None = None
    verdict: Verdict | None = None
    model: str | None = Field(default=None, max_length=300)
    history_key: str | None = Field(default=None, max_length=100)
    search: str | None = Field(
        default=None,
        max_length=200,
        description="Text in the name, dtypes, checks, summary, modules, tags or id.",
    )

    def conditions(self) -> list[Condition]:
        wanted = self.model_dump(include=set(JobFilter.model_fields), exclude_none=True)
        text = wanted.pop("search", "").strip()
        model, key = wanted.pop("model", None), wanted.pop("history_key", None)
        found = [jobs.c[name] == value for name, value in wanted.items()]
        if model is not None:
            among = jobs.c.models.contains(f"\n{model}\n", autoescape=True)
            found.append((jobs.c.model == model) | among)
        if text:
            found.append(has_text(jobs.c.words, text) | has_text(jobs.c.traits, text))
        if key is not None:
            in_list = sa.select(spec_runs.c.number).where(spec_runs.c.history_key == key)
            found.append((jobs.c.history_key == key) | jobs.c.number.in_(in_list))
        return found


def folded(text: str) -> str:
    """For search. The databases themselves ignore case only in ASCII, or by their locale."""
    return unicodedata.normalize("NFKC", text).casefold()


def has_text(words: sa.ColumnElement[str], text: str) -> Condition:
    return words.contains(folded(text), autoescape=True)


def no_such_job(job_id: str) -> ApiError:
    return ApiError(404, "no-such-job", f"There is no job {shown(job_id)}. It may have expired.")


def select_job(connection: sa.Connection, *where: Condition, lock: bool = False) -> Job | None:
    """The newest job that matches, listed or not."""
    query = jobs.select().where(*where).order_by(jobs.c.number.desc()).limit(1)
    row = connection.execute(query.with_for_update() if lock else query).first()
    return None if row is None else Job.model_validate(row)


def get_job(connection: sa.Connection, job_id: str) -> Job:
    """Raises `ApiError` (404) if there is none."""
    if (job := select_job(connection, jobs.c.id == job_id)) is None:
        raise no_such_job(job_id)
    return job


def read_job(service: Service, job_id: str) -> Job:
    """`get_job` on a connection of its own."""
    with service.database.read() as connection:
        return get_job(connection, job_id)


def find_job(connection: sa.Connection, key: str) -> Job:
    """By its id, or by the number that pages show. Raises `ApiError` (404)."""
    wanted = jobs.c.id == key
    if (number := job_number(key.strip().removeprefix("#"))) is not None:
        wanted |= jobs.c.number == number
    if (job := select_job(connection, _LISTED, wanted)) is None:
        raise no_such_job(key)
    return job


def job_number(text: str) -> int | None:
    """None for an id, which has 16 characters that may all be digits."""
    return int(text) if text.isdecimal() and len(text) < 16 else None


def list_jobs(
    connection: sa.Connection,
    where: Sequence[Condition],
    limit: int | None = None,
    before: int | None = None,
    *,
    newest_first: bool = True,
) -> list[Job]:
    """`before` is the `number` of the last job on the previous page."""
    order = jobs.c.number.desc() if newest_first else jobs.c.number
    query = jobs.select().where(_LISTED, *where).order_by(order).limit(limit)
    if before is not None:
        query = query.where(jobs.c.number < before)
    return [Job.model_validate(row) for row in connection.execute(query)]


def count_jobs(
    connection: sa.Connection, where: Sequence[Condition] = (), stalled: Collection[str] = ()
) -> Counter[str]:
    """By verdict for jobs that are done, and by state for the rest; the `stalled` ones apart."""
    keys = (jobs.c.state, jobs.c.verdict)
    query = sa.select(*keys, sa.func.count()).where(_LISTED, *where).group_by(*keys)
    counts = Counter({verdict or state: n for state, verdict, n in connection.execute(query)})
    if stalled:
        among = sa.select(sa.func.count()).where(_LISTED, jobs.c.id.in_(stalled), *where)
        counts["stalled"] = connection.execute(among).scalar_one()
        counts[State.RUNNING] -= counts["stalled"]
    return counts


def get_specs(connection: sa.Connection, job_id: str) -> list[dict[str, Any]] | None:
    """The specs as submitted. None until a webhook's job has fetched them."""
    query = sa.select(documents.c.specs).where(documents.c.job_id == job_id)
    specs: list[dict[str, Any]] | None = connection.scalar(query)
    return specs


def get_needs(connection: sa.Connection, job_id: str) -> Needs:
    query = sa.select(documents.c.needs).where(documents.c.job_id == job_id)
    return read_needs(connection.scalar(query) or "{}")


def list_cases(connection: sa.Connection, job_id: str, *where: Condition) -> list[CaseRow]:
    """The results so far, parsing none of their reports."""
    columns = (cases.c[name] for name in CaseRow.model_fields)
    query = sa.select(*columns).where(cases.c.job_id == job_id, *where).order_by(cases.c.index)
    return [CaseRow(**row) for row in connection.execute(query).mappings()]


def case_rows(
    connection: sa.Connection, job_id: str, indices: Collection[int]
) -> dict[int, CaseRow]:
    return {row.index: row for row in list_cases(connection, job_id, cases.c.index.in_(indices))}


def get_case(connection: sa.Connection, job_id: str, index: int) -> CaseReport | None:
    found = _case_texts(connection, job_id, cases.c.index == index) if 0 <= index < 2**31 else []
    return CaseReport.model_validate_json(found[0]) if found else None


def get_outlines(connection: sa.Connection, job_id: str) -> list[CaseReport]:
    """The results so far, without their tensors."""
    outlines = sa.select(cases.c.outline).where(cases.c.job_id == job_id).order_by(cases.c.index)
    return [CaseReport.model_validate_json(each) for each in connection.scalars(outlines)]


def report_json(connection: sa.Connection, job_id: str) -> bytes | None:
    """The whole report, joined from its stored pieces without parsing them."""
    head = connection.scalar(sa.select(documents.c.head).where(documents.c.job_id == job_id))
    if head is None:
        return None
    return with_member(head.encode(), "cases", b"[%s]" % b",".join(_case_texts(connection, job_id)))


def with_member(document: bytes, key: str, value: bytes) -> bytes:
    """The JSON object `document`, which is not empty, with one more member."""
    return b'%s,"%s":%s}' % (document[:-1], key.encode(), value)


def get_log(connection: sa.Connection, job_id: str) -> str:
    chunks = sa.select(logs.c.text).where(logs.c.job_id == job_id).order_by(logs.c.id)
    return "".join(connection.scalars(chunks))


def _case_texts(connection: sa.Connection, job_id: str, *conditions: Condition) -> list[bytes]:
    query = sa.select(cases.c.outline, cases.c.tensors).where(cases.c.job_id == job_id, *conditions)
    return [
        with_member(outline.encode(), "tensors", zlib.decompress(tensors))
        for outline, tensors in connection.execute(query.order_by(cases.c.index))
    ]
