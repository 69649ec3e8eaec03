"""`parity repo`."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer

from ..errors import ApiError, SetupError
from .options import DataDir, RequiredLabels, service_at

repositories = typer.Typer(
    help="Register repositories to test, and approve forks.", no_args_is_help=True
)
Name = Annotated[str, typer.Argument(metavar="OWNER/NAME", help="As the forge spells it.")]


class ForgeName(StrEnum):
    GITHUB = "github"
    GITLAB = "gitlab"
    GITEA = "gitea"


@repositories.command()
def add(
    forge: Annotated[ForgeName, typer.Argument(case_sensitive=False)],
    name: Name,
    clone_url: Annotated[str, typer.Option(metavar="URL", help="Where workers fetch from.")],
    token_file: Annotated[
        Path,
        typer.Option(
            metavar="FILE", help="A token that can read it and set statuses; - for standard input."
        ),
    ] = Path("-"),
    secret_file: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE", help="Its webhook's secret.  [default: PARITY_WEBHOOK_SECRET]"
        ),
    ] = None,
    app_id: Annotated[
        str | None,
        typer.Option(metavar="ID", help="A GitHub App to act as; the token file is then its key."),
    ] = None,
    api_url: Annotated[
        str | None, typer.Option(metavar="URL", help="[default: found from the clone URL]")
    ] = None,
    spec: Annotated[str, typer.Option(metavar="PATH", help="The file to run.")] = "parity.yaml",
    context: Annotated[str, typer.Option(metavar="NAME", help="The status's name.")] = "parity",
    label: RequiredLabels = None,
    callback: Annotated[
        str | None, typer.Option(metavar="URL", help="Notified whenever one of its jobs ends.")
    ] = None,
    network: Annotated[
        bool | None,
        typer.Option(help="Let its jobs use the network.  [default: no, or as it was registered]"),
    ] = None,
    data_dir: DataDir = None,
) -> None:
    """Register a repository, or replace its registration."""
    from pydantic import SecretStr, ValidationError

    from ..forges.app_tokens import app_login
    from ..forges.repositories import Repository, default_api_url, find_repository, register
    from ..notify.callbacks import check_callback
    from ..worker.sandboxes import NO_SANDBOX, check_runs_commits

    if callback is not None:
        with _as_usage():
            check_callback(callback)
    try:
        repository = Repository(
            name=name,
            forge=forge.value,
            clone_url=clone_url,
            api_url=api_url or default_api_url(forge, name, clone_url),
            token=SecretStr(_read_secret(token_file, "API token")),
            secret=SecretStr(_read_secret(secret_file, "webhook secret")) if secret_file else None,
            app_id=app_id,
            spec=spec,
            context=context,
            labels=label or [],
            callback=callback,
        )
    except ValidationError as error:
        first = error.errors()[0]
        option = str(first["loc"][0]).removesuffix("s").replace("_", "-")
        raise SetupError(f"--{option} is not valid. {first['msg']}.") from None
    if app_id:
        app_login(repository)
    service = service_at(data_dir)
    checked = check_runs_commits(service, repository.labels)
    with service.database.write() as connection:
        earlier = find_repository(connection, name)
        network = bool(earlier and earlier.network) if network is None else network
        register(connection, repository.model_copy(update={"network": network}))
    if not checked:
        print(f"warning: No worker for it is running yet. {NO_SANDBOX}", file=sys.stderr)
    secret = "its own secret" if secret_file else "the service's PARITY_WEBHOOK_SECRET"
    print(
        f"Registered {name} in {service.database.name}.\n"
        f"Point its webhook at {service.settings.base_url}/v1/hooks/{forge}, with {secret}."
    )


@repositories.command("list")
def list_(data_dir: DataDir = None) -> None:
    """List the registered repositories."""
    from ..forges.repositories import list_repositories

    with service_at(data_dir, create=False).database.read() as connection:
        for each in list_repositories(connection):
            network = "  with the network" * each.network
            print(f"{each.name:<32} {each.forge:<7} {each.spec:<12} {each.clone_url}{network}")


@repositories.command()
def remove(name: Name, data_dir: DataDir = None) -> None:
    """Forget a repository, with its token and secret. Its jobs stay."""
    from ..forges.repositories import unregister

    with _as_usage(), service_at(data_dir, create=False).database.write() as connection:
        unregister(connection, name)


@repositories.command()
def held(data_dir: DataDir = None) -> None:
    """List the commits from forks that wait for approval."""
    from ..forges.approval import list_held

    with service_at(data_dir, create=False).database.read() as connection:
        for each in list_held(connection):
            print(f"{each.repository} {each.commit}  #{each.pull_request}  {each.since:%F %R} UTC")


@repositories.command()
def approve(
    name: Name,
    commit: Annotated[str, typer.Argument(help="The whole hash.")],
    data_dir: DataDir = None,
) -> None:
    """Run one commit from a fork, and print the job's id. Read its code first."""
    from ..forges import approval

    with _as_usage():
        print(approval.approve(service_at(data_dir, create=False), name, commit).id)


@repositories.command()
def rerun(
    job_id: Annotated[str, typer.Argument(metavar="JOB", help="Its id or its number.")],
    data_dir: DataDir = None,
) -> None:
    """Fetch and run a job's commit again, and print the new job's id."""
    from ..forges import approval
    from ..jobs.queries import find_job

    service = service_at(data_dir, create=False)
    with _as_usage():
        with service.database.read() as connection:
            job = find_job(connection, job_id)
        print(approval.rerun(service, job).id)


@contextmanager
def _as_usage() -> Iterator[None]:
    """Report an error such as an unknown name as bad usage (exit 2). A full queue is not one."""
    try:
        yield
    except ApiError as refusal:
        if refusal.status == 429:
            raise
        raise SetupError(refusal.detail) from None


def _read_secret(file: Path, what: str) -> str:
    """Secrets are never arguments, which other users and the shell's history can see."""
    try:
        if str(file) != "-":
            text = file.read_text(encoding="utf-8-sig")
        elif sys.stdin.isatty():
            text = typer.prompt(what, hide_input=True, err=True)
        else:
            text = sys.stdin.readline()
            text += sys.stdin.read() if text.startswith("-----BEGIN") else ""
    except (OSError, UnicodeError) as error:
        cause = getattr(error, "strerror", "it is not UTF-8")
        raise SetupError(f"Cannot read the {what} from that file: {cause}.") from None
    if not text.strip():
        raise SetupError(f"The {what} is empty. Give it in a file, or on standard input.")
    return text.strip()
