"""Jobs, cases and workers, as they are read from the database."""

from datetime import datetime
from enum import StrEnum
from typing import Any

from pydantic import BaseModel, ConfigDict, Field

from parity.report.base import Number, Verdict


class Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)


class State(StrEnum):
    QUEUED = "queued"
    RUNNING = "running"
    DONE = "done"
    CANCELLED = "cancelled"

    @property
    def final(self) -> bool:
        return self in (State.DONE, State.CANCELLED)


class Tags(Record):
    """Which code a job is about."""

    repository: str | None = Field(default=None, max_length=300)
    commit: str | None = Field(default=None, max_length=100)
    branch: str | None = Field(default=None, max_length=300)
    pull_request: int | None = Field(default=None, ge=0, lt=2**53)


class _Headline(Record):
    """A separate base class, so that these fields come before the tags in a job's JSON."""

    id: str
    state: State
    verdict: Verdict | None = Field(description="Set once the job is done.")
    summary: str | None


class Job(Tags, _Headline):
    number: int = Field(description="Counts up in the order of submission.")
    name: str
    model: str
    reference: str
    candidate: str
    traits: str | None = Field(default=None, description="Its dtypes and checks.")
    margin: Number | None = Field(description="The largest error divided by limit.")
    module: str | None = Field(description="Where the first failing case starts to differ.")
    cases_total: int
    cases_done: int
    history_key: str = Field(description="The same for all runs of one spec, or of one list.")
    submitter: str | None = Field(description="The name of the token that submitted it.")
    created_at: datetime
    started_at: datetime | None
    finished_at: datetime | None
    #: For a webhook's job: the commit from which a worker fetches the specs.
    source: dict[str, Any] | None = Field(default=None, exclude=True)
    #: For a job that makes a reproduction: the job that has the failing case.
    parent_id: str | None = Field(default=None, exclude=True)


class CaseRow(Record):
    index: int
    name: str
    verdict: Verdict
    summary: str
    margin: Number | None
    module: str | None
    parameters: dict[str, Any]
    seconds: float


class Activity(Record):
    """What one worker is doing for a job."""

    worker: str
    case: int | None = None
    side: str | None = None
    stage: str = "start"
    probe: str | None = None
    block: str | None = Field(default=None, description="The module that is being judged alone.")
    seconds_left: int | None = Field(default=None, description="An estimate, for this case.")
    first_verdict: str | None = Field(default=None, description="On the case as given.")


class Progress(Record):
    position: int | None = Field(description="While queued: how many jobs are ahead of it.")
    blocked: str | None = Field(description="Set if no live worker can take it, with the reason.")
    stalled: bool = Field(default=False, description="It has started, and no worker is running it.")
    running: list[Activity]


class Offer(Record):
    """A worker's hardware, labels and versions. Equal offers form a pool, with one queue."""

    devices: dict[str, str]
    labels: list[str]
    versions: dict[str, str]
    slots: int
    threads: int
    memory: int = Field(description="Bytes for each job.")
    folders: list[str] = Field(default=[], description="Where specs may name code and files.")
    hosts: list[str] = Field(default=[], description="The servers that specs may name.")
    sandbox: bool = Field(default=False, description="Whether it has one.")
    commits: bool = Field(
        default=False,
        description="Whether it runs webhooks' commits: it has a sandbox, or that is turned off.",
    )
    uploads: bool = Field(default=False, description="Whether it runs uploaded code.")


class WorkerRow(Record):
    id: str
    host: str
    pool: str
    offer: Offer
    draining: bool
    started_at: datetime
    silent_seconds: float = Field(description="Since its last heartbeat.")
    live: bool
    jobs: list[str] = Field(description="The ids of the jobs that it is running.")
