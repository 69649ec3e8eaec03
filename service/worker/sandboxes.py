"""Which of a worker's jobs run in a sandbox, and what they may see there."""

import os
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from parity.core.errors import SpecError
from parity.spec.cases import expand
from parity.spec.paths import LocalPath, addresses, local_paths
from parity.spec.schema import Spec

from ..errors import SetupError
from ..isolation.processes import job_environment, without_secrets
from ..isolation.sandbox import Sandbox
from ..isolation.supervisor import Sandboxes
from ..settings import Settings
from .machine import job_threads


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


def usable_sandbox(settings: Settings) -> Sandbox | None:
    """None if there is none. Raises `SetupError` if uploaded code is to run all the same."""
    if (problem := sandbox_problem(settings)) and settings.run_uploads:
        raise SetupError(f"--run-uploads needs a sandbox. {problem}")
    return None if problem else base_sandbox(settings)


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
