"""`parity doctor`: checks this machine and its settings, and says how to fix each problem."""

import os
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import dataclass, replace
from importlib.util import find_spec
from pathlib import Path
from typing import Literal

from sqlalchemy.exc import SQLAlchemyError

from parity.core.errors import unknown_name
from parity.report.figures import plural, size
from parity.report.schema import CaseReport
from parity.spec.loading import specs_from_data

from .access.tokens import tokens_in_use
from .context import Service
from .errors import SetupError
from .isolation.processes import WarmParent, job_environment
from .isolation.supervisor import Supervisor
from .jobs.routing import live_workers
from .settings import Settings, WebhookSettings, read_settings
from .store.database import Database, reason
from .store.tables import jobs
from .store.vault import missing_key, without_key
from .worker.local import run_locally
from .worker.machine import job_memory, job_threads
from .worker.sandboxes import base_sandbox, sandbox_problem, sandboxes_for, without_sandbox

# Read by the command line and by the engine.
_OTHER_VARIABLES = ("PARITY_SERVER", "PARITY_TOKEN", "PARITY_CACHE_DIR", "PARITY_INFERENCE_KEY")
# Room for one pretrained model of ordinary size.
_LOW_DISK = 2**30
_PACKAGES = {
    "onnxruntime": 'the onnx candidate: pip install ".[onnx]"',
    "optimum.quanto": 'the int8 candidate: pip install ".[int8]"',
    "psycopg": 'Postgres: pip install ".[postgres]"',
}
_PROGRAMS = {"c++": "the compile candidate on CPU", "git": "jobs from webhooks"}
_TEST_SPEC = {
    "model": "bert-attention",
    "config": {"hidden_size": 32, "num_attention_heads": 2},
    "candidate": ["fused", {"name": "fused", "config": {"layer_norm_eps": 1e-3}}],
    "probes": "none",
    "diagnose": False,
}


@dataclass(frozen=True)
class Observation:
    status: Literal["ok", "note", "problem"]
    subject: str
    message: str


def examine(data_dir: Path | None) -> Iterator[Observation]:
    """Run every check. This changes nothing: it neither creates nor migrates a database."""
    yield from (Observation("note", "settings", message) for message in unknown_variables())
    try:
        settings = read_settings(Settings, data_dir=data_dir)
        read_settings(WebhookSettings)
    except SetupError as error:
        yield Observation("problem", "settings", str(error))
        return
    for folder in settings.allowed_folders:
        if not folder.expanduser().is_dir():
            yield Observation("problem", "settings", f"The allowed folder {folder} is missing.")
    yield from _database(settings)
    yield from _disks(settings)
    yield from _optional_parts()
    yield from _sandbox(settings)
    yield from _engine(settings)


def unknown_variables() -> list[str]:
    """A warning for each `PARITY_*` variable that is not a setting."""
    fields = [*Settings.model_fields, *WebhookSettings.model_fields]
    known = {f"PARITY_{name.upper()}" for name in fields}.union(_OTHER_VARIABLES)
    return [
        unknown_name("setting", name, known).partition(" Known: ")[0] + " It has no effect."
        for name in sorted(os.environ)
        if name.startswith("PARITY_") and name not in known
    ]


def _database(settings: Settings) -> Iterator[Observation]:
    has_tokens = False
    if settings.database_url is None and not settings.database_file.exists():
        yield Observation("ok", "database", f"None yet; it will be made in {settings.data_dir}.")
    else:
        try:
            database = Database(settings)
            with database.read() as connection:
                if not database.engine.dialect.has_table(connection, jobs.name):
                    yield Observation("ok", "database", f"{database.name} answers, and is empty.")
                else:
                    has_tokens = tokens_in_use(connection)
                    workers = live_workers(Service(settings, database), connection)
                    yield Observation("ok", "database", f"{database.name} answers.")
                    if unreadable := without_key(connection):
                        yield Observation("problem", "secrets", missing_key(unreadable))
                    count = f"{plural(len(workers), 'worker')} taking jobs."
                    yield Observation("ok" if workers else "note", "workers", count)
        except (SetupError, SQLAlchemyError) as error:
            yield Observation("problem", "database", f"{reason(error)}.")
            return
    if has_tokens or settings.is_local:
        yield Observation("ok", "access", "Tokens are needed." if has_tokens else "Loopback only.")
    else:
        advice = f"Serving {settings.base_url} needs a token: `parity token create NAME`."
        yield Observation("problem", "access", advice)


def _sandbox(settings: Settings) -> Iterator[Observation]:
    if problem := sandbox_problem(settings):
        hooks = settings.sandbox != "off" and read_settings(WebhookSettings).webhook_secret
        status: Literal["problem", "note"] = "problem" if settings.run_uploads or hooks else "note"
        yield Observation(status, "sandbox", without_sandbox(settings, problem))
        return
    spec, sandbox = specs_from_data([_TEST_SPEC | {"candidate": "fused"}]), base_sandbox(settings)
    with closing(WarmParent(sandbox.environment)) as parent:
        (home := parent.scratch / "work").mkdir()
        boxes = sandboxes_for(replace(sandbox, home=home), spec, None, uploaded=False)
        updates = Supervisor(parent=parent, specs=spec, folder=home, sandboxes=boxes).updates([0])
        *_, case = (update for update in updates if isinstance(update, CaseReport))
    if case.verdict == "pass":
        yield Observation(
            "ok", "sandbox", "A job runs in it, with no network and a read-only system."
        )
    else:
        yield Observation("problem", "sandbox", f"A test job went wrong in it. {case.summary}")


def _disks(settings: Settings) -> Iterator[Observation]:
    folders = [Path(tempfile.gettempdir())]
    if settings.database_url is None:
        data = settings.data_dir.expanduser().absolute()
        folders.append(next(folder for folder in (data, *data.parents) if folder.exists()))
    for folder in dict.fromkeys(folders):
        if not folder.is_dir() or not os.access(folder, os.W_OK):
            yield Observation("problem", "disk", f"{folder} is not a writable folder.")
            continue
        free = shutil.disk_usage(folder).free
        status: Literal["ok", "note"] = "ok" if free >= _LOW_DISK else "note"
        yield Observation(status, "disk", f"{size(free)} free in {folder}.")


def _optional_parts() -> Iterator[Observation]:
    for package, use in _PACKAGES.items():
        if not _is_installed(package):
            yield Observation("note", "optional", f"{package} is not installed. It is for {use}.")
    for program, use in _PROGRAMS.items():
        if shutil.which(program) is None:
            yield Observation("note", "optional", f"{program} is not on PATH. It is for {use}.")


def _is_installed(module: str) -> bool:
    try:
        return find_spec(module) is not None
    except ModuleNotFoundError:  # Its parent package is missing too.
        return False


def _engine(settings: Settings) -> Iterator[Observation]:
    threads = job_threads(settings)
    share = f"{plural(threads, 'thread')} and {size(job_memory(settings))}"
    yield Observation("ok", "machine", f"{plural(settings.slots, 'slot')}, each with {share}.")
    with closing(WarmParent(job_environment(threads, settings.job_variables))) as parent:
        report = run_locally(parent, specs_from_data([_TEST_SPEC]), lambda *_: None)
    for subject, found in (
        ("versions", report.environment.versions),
        ("devices", report.environment.devices),
    ):
        if found:
            yield Observation("ok", subject, ", ".join(f"{k} {v}" for k, v in found.items()))
    sound, faulty = report.cases
    if (sound.verdict, faulty.verdict) == ("pass", "fail"):
        yield Observation("ok", "engine", "A sound kernel passes, and a planted fault fails.")
    else:
        wrong = sound if sound.verdict != "pass" else faulty
        yield Observation("problem", "engine", f"A test job went wrong. {wrong.summary}")
