"""One attempt to run a shard, from taking its lease to storing its last result."""

import codecs
import threading
import time
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

import tenacity
from sqlalchemy.exc import SQLAlchemyError

from parity.core.errors import Refusal, SpecError, describe
from parity.core.settings import validate
from parity.report.progress import Provisional, Stage
from parity.report.schema import CaseReport, Environment
from parity.spec.cases import expand
from parity.spec.schema import Spec

from ..forges.specs import fetch_specs
from ..isolation.parallel import parallel_updates
from ..isolation.processes import WarmParent
from ..isolation.supervisor import Limits, ProcessDied, Supervisor, Update, error_at
from ..jobs.confinement import check_hosts, check_paths, localize_specs
from ..jobs.leases import LOG_CUT_NOTE, Lease
from ..jobs.routing import dispatch
from ..logs import log
from ..store.database import is_outage, reason
from ..store.records import Offer
from ..store.uploads import PREFIX, fetch_upload, store_upload

MAX_STARTS = 3
# How often progress is saved. A cancelled job is noticed within this time.
_SAVE_SECONDS = 0.25
Result = TypeVar("Result")


class Interrupted(Exception):
    """The worker is stopping and cannot wait for the shard."""


def retry_outages(call: Callable[[], Result], interrupt: threading.Event) -> Result:
    """Retry `call` while the database is down or full. Raises `Interrupted` on `interrupt`."""

    def sleep(seconds: float) -> None:
        if interrupt.wait(seconds):
            raise Interrupted

    def warn(state: Any) -> None:
        cause = reason(state.outcome.exception())
        log.warning("The database failed, and will be tried again: %s", cause)

    outage, backoff = tenacity.retry_if_exception(is_outage), tenacity.wait_exponential(0.1, max=2)
    return tenacity.Retrying(sleep, retry=outage, wait=backoff, before_sleep=warn)(call)


@dataclass
class ShardAttempt:
    lease: Lease
    parent: WarmParent
    offer: Offer
    #: A temporary folder for this attempt alone.
    folder: Path
    interrupt: threading.Event
    slot: int
    # Maps each temporary path to what the spec called it.
    _aliases: dict[str, str] = field(default_factory=dict)
    # Not stored yet.
    _reports: list[CaseReport] = field(default_factory=list)
    _output: str = ""
    _stage: Stage | None = None
    _environment: Environment | None = None
    #: Stored with the stage, for a cancel to keep.
    _provisional: Provisional | None = None

    def run(self) -> None:
        """Raises `LeaseLost` or `Interrupted` if it had to stop; the process is then killed."""
        lease = self.lease
        if lease.starts > MAX_STARTS:
            self._give_up(
                lease.last_stage,
                f"Its worker died on each of {MAX_STARTS} starts, so it was not tried again. "
                "Look at the workers' logs, and at whether the job exhausts their machine.",
            )
            return
        try:
            if (supervisor := self._prepare()) is None:
                return
            if lease.job.parent_id is None:
                only, offer = list(lease.remaining or ()), self.offer
                self._follow(parallel_updates(supervisor, only, offer.devices, offer.threads))
            else:
                self._reproduce(supervisor)
            self._retry(lambda: self._save(last=True))
        except (SpecError, Refusal, ProcessDied) as error:
            self._give_up(Stage(0, None, "spec"), " ".join(str(error).split()))
        except OSError as error:
            self._give_up(Stage(0, None, "prepare"), f"The worker failed: {describe(error)}")

    def _prepare(self) -> Supervisor | None:
        """Fetch the job's files. Returns None if its specs turn out to need another worker."""
        lease, service = self.lease, self.lease.service
        settings = service.settings
        folders, home = settings.allowed_folders, self.folder / "work"
        home.mkdir(parents=True)
        if lease.job.source is not None:
            found = self._retry(lambda: fetch_specs(service, lease.job, home))
            folders = [home, *folders]
            self._aliases[f"{home}/"] = ""
            if lease.specs is None:
                check_paths(found, folders, exist=True)
                needs = self._retry(lambda: lease.plan(found))
                if needs.unmet(self.offer):
                    self._retry(lease.release)
                    return None
                dispatch(service)

        def fetch(upload_id: str) -> Path:
            into = self.folder / "uploads"
            path = self._retry(lambda: fetch_upload(service.database, upload_id, into))
            self._aliases[str(path)] = PREFIX + upload_id
            return path

        specs, only = self._specs(), lease.remaining or None
        check_hosts(expand(specs, only), settings.allowed_hosts)
        return Supervisor(
            parent=self.parent,
            specs=localize_specs(specs, only, folders, fetch),
            folder=home,
            import_path=[] if lease.job.source is None else [home],
            limits=Limits(settings.job_timeout, self.offer.memory),
            slot=self.slot,
        )

    def _retry(self, call: Callable[[], Result]) -> Result:
        return retry_outages(call, self.interrupt)

    def _specs(self) -> list[Spec]:
        return [validate(Spec, data) for data in self.lease.specs or ()]

    def _reproduce(self, supervisor: Supervisor) -> None:
        self._follow(supervisor.write_bundle(path := self.folder / "repro.zip"))

        def store() -> None:
            with path.open("rb") as file:
                upload = store_upload(self.lease.service.database, file, path.name)
            self.lease.save_reproduction(upload.id)

        self._retry(store)

    def _follow(self, updates: Generator[Update, None, None]) -> None:
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        saved = time.monotonic()
        with closing(updates):
            for update in updates:
                self._collect(decode(update) if isinstance(update, bytes) else update)
                if self.interrupt.is_set():
                    self._save_progress()
                    raise Interrupted
                if time.monotonic() - saved >= _SAVE_SECONDS:
                    self._save_progress()
                    saved = time.monotonic()

    def _collect(self, update: Update | str) -> None:
        if isinstance(update, Stage):
            self._stage = update
        elif isinstance(update, Environment):
            self._environment = update
        elif isinstance(update, Provisional):
            self._provisional = Provisional(**dict(_as_written(update, self._aliases)))
        elif isinstance(update, CaseReport):
            self._reports.append(_as_written(update, self._aliases))
            if self.lease.remaining:
                self.lease.remaining.remove(update.index)
        elif isinstance(update, str):
            self._output = _tail(self._output + update, self.lease.service.settings.max_log_size)

    def _save_progress(self) -> None:
        """Does not retry during an outage, because the job's process must still be watched."""
        try:
            if self._reports or self._output or self._stage:
                self._save(last=False)
            else:
                self.lease.check()
        except SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.debug("Progress was not stored: %s", reason(error))

    def _save(self, last: bool) -> None:
        self.lease.save(
            environment=self._environment,
            reports=self._reports,
            stage=self._stage,
            provisional=self._provisional,
            log=self._output,
            last=last,
        )
        self._reports, self._output, self._stage = [], "", None

    def _give_up(self, stage: Stage | None, message: str) -> None:
        """Put the error on every case that has no result."""
        log.warning("Cannot run: %s", message)
        remaining: Sequence[int] = self.lease.remaining or ()
        try:
            cases = expand(self._specs())
        except SpecError:  # This worker lacks a plug-in that the API has.
            cases = []
        if not cases or self.lease.job.parent_id is not None:
            self._save_progress()
            self._retry(lambda: self.lease.fail_job(message))
            return
        stage = stage or Stage(0, None, "start")
        self._reports += [error_at(cases[index], stage, message) for index in remaining]
        self._retry(lambda: self._save(last=True))


def _as_written(case: CaseReport, aliases: dict[str, str]) -> CaseReport:
    """Undo temporary paths, so that case names match across commits and shrunk specs can rerun."""
    if not aliases:
        return case
    text = case.model_dump_json()
    for path, written in aliases.items():
        text = text.replace(path, written)
    return CaseReport.model_validate_json(text)


def _tail(text: str, limit: int) -> str:
    if len(text) * 4 <= limit or len(encoded := text.encode()) <= limit:
        return text
    note = LOG_CUT_NOTE.format(limit=limit)
    return note + encoded[-max(limit - len(note), 1) :].decode(errors="ignore")
