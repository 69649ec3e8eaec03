"""Which of a worker's jobs run in a sandbox, and what they may see there."""

import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from parity.core.errors import SpecError
from parity.spec.cases import expand
from parity.spec.paths import LocalPath, addresses, local_paths
from parity.spec.schema import Spec

from ..context import Service
from ..errors import SetupError
from ..forges.repositories import list_repositories
from ..isolation.processes import job_environment, without_secrets
from ..isolation.sandbox import Sandbox
from ..isolation.supervisor import Sandboxes
from ..jobs.routing import live_workers
from ..logs import log
from ..settings import Settings, WebhookSettings, read_settings
from .machine import job_threads

# Its start fits in a commit's status.
NO_SANDBOX = (
    "Commits are refused on a worker without a sandbox: install bubblewrap there. Or start it with "
    "PARITY_SANDBOX=off, and whoever can push can read its files, the database and its secrets."
)


def base_sandbox(settings: Settings) -> Sandbox:
    """With nothing of any job in it."""
    database = settings.database_url.get_secret_value() if settings.database_url else ""
    file = Path(database.removeprefix("sqlite:///")) if database.startswith("sqlite") else None
    return Sandbox(
        environment=job_environment(job_threads(settings), settings.job_variables),
        disk=settings.job_disk,
        processes=settings.job_processes,
        hidden=[(file or settings.database_file).absolute().parent],
    )


def sandbox_problem(settings: Settings) -> str | None:
    return (
        "PARITY_SANDBOX is off." if settings.sandbox == "off" else base_sandbox(settings).problem()
    )


def usable_sandbox(service: Service) -> Sandbox | None:
    """For a worker that starts. If there is none, it logs what that means for commits, or raises
    `SetupError` if uploaded code is to run."""
    settings = service.settings
    if not (problem := sandbox_problem(settings)):
        return base_sandbox(settings)
    if settings.run_uploads:
        raise SetupError(f"--run-uploads needs a sandbox. {problem}")
    with service.database.read() as connection:
        has_hooks = list_repositories(connection) or read_settings(WebhookSettings).webhook_secret
    log.log(
        logging.WARNING if has_hooks else logging.INFO, "%s", without_sandbox(settings, problem)
    )
    return None


def without_sandbox(settings: Settings, problem: str) -> str:
    unguarded = "Commits from webhooks run with all of the worker's rights."
    return f"{problem} {unguarded if settings.sandbox == 'off' else NO_SANDBOX}"


def check_runs_commits(service: Service, labels: Sequence[str]) -> bool:
    """Raises `SetupError` if the workers with these labels would refuse every commit. False if
    that cannot be known yet."""
    with service.database.read() as connection:
        live = live_workers(service, connection)
    if suited := [worker for worker in live if set(labels) <= set(worker.offer.labels)]:
        if not any(worker.offer.commits for worker in suited):
            names = ", ".join(worker.id for worker in suited)
            raise SetupError(
                f"No worker has a sandbox; the log of each says why ({names}). {NO_SANDBOX}"
            )
        return True
    # With SQLite, the worker will be on this machine.
    settings, one_host = service.settings, service.database.is_sqlite
    if one_host and settings.sandbox != "off" and (problem := sandbox_problem(settings)):
        raise SetupError(without_sandbox(settings, problem))
    return one_host


def sandboxes_for(
    base: Sandbox, specs: Sequence[Spec], only: Sequence[int] | None, *, uploaded: bool
) -> Sandboxes:
    """`base` has the job's home. The specs' paths are absolute."""
    from huggingface_hub.constants import HF_HUB_CACHE

    assert base.home is not None
    cases = expand(specs, only)
    for field in addresses(cases).values() if not base.network else ():
        advice = "attach no files" if uploaded else "register the repository with --network"
        raise SpecError.at(field, f"This job has no network. To reach a server, {advice}.")
    paths = [
        each
        for each in local_paths(specs, base.home, only)
        if base.home not in each.under(base.home).parents
    ]
    named = {name for case in cases if (name := case.spec.pretrained) and not os.path.isabs(name)}  # noqa: PTH117
    models = [Path(HF_HUB_CACHE, f"models--{name.replace('/', '--')}") for name in sorted(named)]
    environment = dict(base.environment)
    if not base.network:
        environment = without_secrets(environment) | {"HF_HUB_OFFLINE": "1"}
        environment["HF_HUB_CACHE"] = HF_HUB_CACHE

    def showing(paths: Iterable[LocalPath]) -> Sandbox:
        readable = [*base.readable, *(folder for path in paths for folder in _needed(path))]
        return replace(
            base, environment=environment, readable=[*readable, *models * (not base.network)]
        )

    # A bundle holds the expected values.
    own = (path for path in paths if path.field != "reference.bundle")
    return Sandboxes(
        judge=showing(paths),
        candidate=showing(own) if uploaded else None,
        fetches_models=bool(models) and not base.network,
    )


def _needed(local: LocalPath) -> Iterator[Path]:
    path = Path(local.written_path)
    if not local.is_code:
        yield path
    elif path.suffix == ".py":
        yield path.parent
    else:  # An environment, whose Python is a link to the one that it was made from.
        python = path / "bin/python" if path.is_dir() else path
        yield from (python.parents[1], python.resolve().parents[1])
