"""One attempt to run a shard, from fetching its files to storing its last result."""

import threading
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeVar

import tenacity

from parity.core.errors import Refusal, SpecError, describe
from parity.core.settings import validate
from parity.report.progress import Stage
from parity.spec.cases import expand
from parity.spec.schema import Spec

from ..forges.specs import fetch_specs
from ..isolation.parallel import parallel_updates
from ..isolation.processes import WarmParent
from ..isolation.sandbox import Sandbox
from ..isolation.supervisor import Limits, ProcessDied, Sandboxes, Supervisor, Update, error_at
from ..jobs.confinement import check_hosts, localize_specs
from ..jobs.routing import dispatch
from ..jobs.started_shard import ShardLost, StartedShard
from ..logs import log
from ..store.database import is_outage, reason
from ..store.records import Offer
from ..store.uploads import PREFIX, fetch_upload, store_upload
from .progress_saver import ProgressSaver
from .sandboxes import NO_SANDBOX, sandboxes_for

MAX_STARTS = 3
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
    shard: StartedShard
    parent: WarmParent
    offer: Offer
    #: None if this machine has none, or it is turned off.
    sandbox: Sandbox | None
    #: A temporary folder for this attempt alone.
    folder: Path
    interrupt: threading.Event
    slot: int
    # Maps each temporary path to what the spec called it.
    _aliases: dict[str, str] = field(default_factory=dict)

    def run(self) -> None:
        """Raises `ShardLost` or `Interrupted` if it had to stop; the process is then killed."""
        with closing(ProgressSaver(self.shard, self._aliases)) as self._saver:
            try:
                self._run()
            except (SpecError, Refusal, ProcessDied) as error:
                self._give_up(Stage(0, None, "spec"), " ".join(str(error).split()))
            except (ShardLost, Interrupted):
                raise
            except Exception as error:
                log.exception("The worker failed")
                self._give_up(Stage(0, None, "prepare"), f"The worker failed: {describe(error)}")

    def _run(self) -> None:
        shard, offer = self.shard, self.offer
        if shard.assignment.starts > MAX_STARTS:
            self._give_up(
                shard.last_stage,
                f"Its worker died on each of {MAX_STARTS} starts, so it was not tried again. "
                "Look at the workers' logs, and at whether the job exhausts their machine.",
            )
        elif supervisor := self._prepare():
            if shard.job.parent_id is None:
                only = list(shard.remaining or ())
                self._follow(parallel_updates(supervisor, only, offer.devices, offer.threads))
            else:
                self._reproduce(supervisor)
            self._retry(self._saver.finish)

    def _prepare(self) -> Supervisor | None:
        """Fetch the job's files. Returns None if its specs turn out to need another worker."""
        shard, service = self.shard, self.shard.service
        settings, network = service.settings, False
        folders, home = settings.allowed_folders, self.folder / "work"
        home.mkdir(parents=True)
        if shard.job.source is not None:
            fetched = self._retry(lambda: fetch_specs(service, shard.job, home))
            network = fetched.network
            if shard.specs is None:
                needs = self._retry(lambda: shard.plan(fetched.specs, fetched.needs))
                if needs.unmet(self.offer):
                    self._retry(shard.release)
                    return None
                dispatch(service)
        for name, upload_id in shard.files.items():
            self._fetch(upload_id, home / name)
        if is_foreign := bool(shard.job.source or shard.files):
            folders = [home, *folders]
            self._aliases[f"{home}/"] = ""

        def fetch(upload_id: str) -> Path:
            path = self._fetch(upload_id, None)
            self._aliases[str(path)] = PREFIX + upload_id
            return path

        only = shard.remaining or None
        check_hosts(expand(self._specs(), only), settings.allowed_hosts)
        specs = localize_specs(self._specs(), only, folders, fetch)
        return Supervisor(
            parent=self.parent,
            specs=specs,
            folder=home,
            import_path=[] if shard.job.source is None else [home],
            limits=Limits(settings.job_timeout, self.offer.memory),
            slot=self.slot,
            sandboxes=self._sandboxes(specs, home, network) if is_foreign else None,
        )

    def _fetch(self, upload_id: str, path: Path | None) -> Path:
        database = self.shard.service.database
        return self._retry(lambda: fetch_upload(database, upload_id, self.folder / "uploads", path))

    def _sandboxes(self, specs: list[Spec], home: Path, network: bool) -> Sandboxes | None:
        uploaded, settings = bool(self.shard.files), self.shard.service.settings
        if uploaded and not (self.sandbox and settings.run_uploads):
            raise Refusal("This worker runs no uploaded code. Start it with --run-uploads.")
        if not self.offer.commits:
            raise Refusal(NO_SANDBOX)
        if self.sandbox is None:
            return None
        base = replace(
            self.sandbox,
            home=home,
            network=network,
            readable=[] if uploaded else [each.expanduser() for each in settings.allowed_folders],
            hidden=[*self.sandbox.hidden, self.parent.scratch],
        )
        return sandboxes_for(base, specs, self.shard.remaining or None, uploaded=uploaded)

    def _retry(self, call: Callable[[], Result]) -> Result:
        return retry_outages(call, self.interrupt)

    def _specs(self) -> list[Spec]:
        return [validate(Spec, data) for data in self.shard.specs or ()]

    def _reproduce(self, supervisor: Supervisor) -> None:
        path, most = self.folder / "repro.zip", self.shard.service.settings.max_upload_size
        self._follow(supervisor.write_bundle(path, most))

        def store() -> None:
            with path.open("rb") as file:
                upload = store_upload(self.shard.service.database, file, path.name)
            self.shard.save_reproduction(upload.id)

        self._retry(store)

    def _follow(self, updates: Generator[Update, None, None]) -> None:
        with closing(updates):
            for update in updates:
                self._saver.add(update)
                if self.interrupt.is_set():
                    break
                self._saver.save_if_due()
            else:
                return
        self._saver.try_to_save()
        raise Interrupted

    def _give_up(self, stage: Stage | None, message: str) -> None:
        """Put the error on every case that has no result."""
        log.warning("Cannot run: %s", message)
        try:
            cases = expand(self._specs())
        except SpecError:  # This worker lacks a plug-in that the API has.
            cases = []
        if not cases or self.shard.job.parent_id is not None:
            self._saver.try_to_save()
            self._retry(lambda: self.shard.fail_job(message))
            return
        for index in list(self.shard.remaining or ()):
            self._saver.add(error_at(cases[index], stage or Stage(0, None, "start"), message))
        self._retry(self._saver.finish)
