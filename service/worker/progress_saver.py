"""Stores a running shard's results and log, without ever holding up the watch on its process."""

import codecs
import time
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import TypeVar

from sqlalchemy.exc import SQLAlchemyError

from parity.report.progress import Provisional, Stage
from parity.report.schema import CaseReport, Environment

from ..isolation.supervisor import Update
from ..jobs.started_shard import LOG_CUT_NOTE, StartedShard
from ..logs import log
from ..store.database import is_outage, reason

# How often progress is saved. A cancelled job is noticed within this time.
_SAVE_SECONDS = 0.25
_Case = TypeVar("_Case", bound=CaseReport)


@dataclass
class _Unsaved:
    reports: list[CaseReport] = field(default_factory=list)
    output: str = ""
    stage: Stage | None = None


class ProgressSaver:
    def __init__(self, shard: StartedShard, aliases: Mapping[str, str]) -> None:
        """`aliases` has, for each temporary path, what the spec called it."""
        self._shard, self._aliases = shard, aliases
        self._decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        self._unsaved, self._saved_at = _Unsaved(), time.monotonic()
        self._environment: Environment | None = None
        #: Stored with the stage, for a cancel to keep.
        self._provisional: Provisional | None = None
        self._thread = ThreadPoolExecutor(1)
        #: Gives back what it could not store.
        self._saving: Future[_Unsaved] | None = None

    def add(self, update: Update) -> None:
        if isinstance(update, Stage):
            self._unsaved.stage = update
        elif isinstance(update, Environment):
            self._environment = update
        elif isinstance(update, Provisional):
            self._provisional = _as_written(update, self._aliases)
        elif isinstance(update, CaseReport):
            self._unsaved.reports.append(_as_written(update, self._aliases))
            if self._shard.remaining and update.index in self._shard.remaining:
                self._shard.remaining.remove(update.index)
        elif isinstance(update, bytes):
            self._unsaved.output = self._tail(self._unsaved.output + self._decode(update))

    def save_if_due(self) -> None:
        """Returns at once. Raises `ShardLost`."""
        if self._saving and not self._saving.done():
            return
        self._take_back()
        if time.monotonic() - self._saved_at >= _SAVE_SECONDS:
            batch, self._unsaved, self._saved_at = self._unsaved, _Unsaved(), time.monotonic()
            self._saving = self._thread.submit(self._try_to_store, batch)

    def try_to_save(self) -> None:
        self._take_back()
        self._unsaved = self._try_to_store(self._unsaved)

    def finish(self) -> None:
        """Store the rest, and finish the shard. After an outage it may be called again."""
        self._take_back()
        self._store(self._unsaved, last=True)

    def close(self) -> None:
        self._thread.shutdown(wait=False)

    def _take_back(self) -> None:
        saving, self._saving = self._saving, None
        if saving:
            earlier, later = saving.result(), self._unsaved
            output = self._tail(earlier.output + later.output)
            self._unsaved = _Unsaved(
                earlier.reports + later.reports, output, later.stage or earlier.stage
            )

    def _try_to_store(self, batch: _Unsaved) -> _Unsaved:
        try:
            self._shard.check() if batch == _Unsaved() else self._store(batch, last=False)
        except SQLAlchemyError as error:
            if not is_outage(error):
                raise
            log.debug("Progress was not stored: %s", reason(error))
            return batch
        return _Unsaved()

    def _store(self, batch: _Unsaved, *, last: bool) -> None:
        self._shard.save(
            environment=self._environment,
            reports=batch.reports,
            stage=batch.stage,
            provisional=self._provisional,
            log=batch.output,
            last=last,
        )

    def _tail(self, text: str) -> str:
        limit = self._shard.service.settings.max_log_size
        if len(text) * 4 <= limit or len(encoded := text.encode()) <= limit:
            return text
        note = LOG_CUT_NOTE.format(limit=limit)
        return note + encoded[-max(limit - len(note), 1) :].decode(errors="ignore")


def _as_written(case: _Case, aliases: Mapping[str, str]) -> _Case:
    """Undo temporary paths, so that case names match across commits and shrunk specs can rerun."""
    if not aliases:
        return case
    text = case.model_dump_json()
    for path, written in aliases.items():
        text = text.replace(path, written)
    return type(case).model_validate_json(text)
