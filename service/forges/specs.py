"""Reads a commit's specs, and keeps their paths inside the checkout and the allowed folders."""

import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from parity.core.errors import Refusal, SpecError, describe, shown
from parity.spec.cases import expand
from parity.spec.loading import parse_specs
from parity.spec.paths import LocalPath, local_paths, with_paths
from parity.spec.reader import MAX_BYTES
from parity.spec.schema import Spec

from ..context import Service
from ..hosts import is_listed
from ..jobs.confinement import access_needed, is_interpreter
from ..jobs.history.parents import Witness, store_parents, witnessed
from ..jobs.needs import Access, offers_path
from ..jobs.routing import live_workers
from ..settings import WebhookSettings, read_settings
from ..store.records import Job, Offer
from ..store.uploads import PREFIX
from .checkout import check_out
from .repositories import find_repository
from .source import Source


class Fetched(NamedTuple):
    specs: list[Spec]
    needs: Access
    #: Whether the repository's jobs may use the network.
    network: bool


def fetch_specs(service: Service, job: Job, folder: Path) -> Fetched:
    """Put the files of `job.source` in the empty `folder`, and return its specs."""
    source = Source.model_validate(job.source)
    with service.database.read() as connection:
        repository = find_repository(connection, source.repository)
        offers = [worker.offer for worker in live_workers(service, connection)]
    if repository is None:
        raise Refusal(f"{source.repository} is no longer registered.")

    def are_known(commits: Sequence[str]) -> bool:
        with service.database.read() as connection:
            found = witnessed(connection, source.repository, commits, Witness.CLONE)
        # A job that has its cases has been here before, in its first shard.
        return bool(job.cases_total) or found.issuperset(commits)

    seconds = read_settings(WebhookSettings).fetch_timeout
    parents = check_out(repository, source, folder, seconds, are_known)
    with service.database.write() as connection:
        store_parents(connection, source.repository, parents, Witness.CLONE)
    specs = read_checkout_specs(folder, repository.spec, service.settings.allowed_folders, offers)
    needs = access_needed(expand(specs), None, offers, service.settings.allowed_folders)
    # To wait for what no worker allows would hide the mistake, so that is left to be refused.
    hosts = [h for h in needs.hosts if any(is_listed(h, offer.hosts) for offer in offers)]
    paths = [p for p in needs.paths if any(offers_path(offer, p) for offer in offers)]
    suited = [offer for offer in offers if set(repository.labels) <= set(offer.labels)]
    commits = any(offer.commits for offer in suited)
    return Fetched(specs, Access(paths=paths, hosts=hosts, commits=commits), repository.network)


def read_checkout_specs(
    checkout: Path, name: str, folders: Sequence[Path], offers: Sequence[Offer] = ()
) -> list[Spec]:
    """The specs in the file `name`, with paths relative to the top of the checkout. A path in a
    folder that only another worker's offer has is left for that worker to check.

    Symbolic links that lead outside are then deleted, because code and model folders can open files
    that no spec names. Raises `Refusal` with the cause.
    """
    allowed = [checkout.resolve(), *(folder.expanduser().resolve() for folder in folders)]
    escaping = [link for link in _links(checkout) if not _within(link, allowed)]
    file = checkout / name
    if not _within(file, allowed[:1]):
        raise Refusal(f"{name} is a link that leads out of the repository. Commit the file itself.")
    if not os.path.isfile(file):  # noqa: PTH113 (never raises)
        raise Refusal(f"This commit has no {name}. Add one, such as `model: bert-attention`.")
    try:
        with file.open("rb") as opened:
            specs = parse_specs(opened.read(MAX_BYTES + 1))
        paths = {}
        for local in local_paths(specs, file.parent):
            path = local.under(file.parent)
            elsewhere = any(offers_path(offer, local.written_path) for offer in offers)
            if _within(path, allowed) or not elsewhere:
                _check(local, path, checkout, allowed, escaping)
            if file.parent != checkout and path.is_relative_to(checkout):
                moved = f"./{path.relative_to(checkout)}{local.text[len(local.written_path) :]}"
                paths[local.field.rpartition(".")[2], local.text] = moved
    except SpecError as error:
        raise Refusal(f"{name}: {describe(error)}") from None
    for link in escaping:
        link.unlink()
    return [with_paths(spec, paths) if paths else spec for spec in specs]


def _check(
    local: LocalPath, path: Path, checkout: Path, allowed: Sequence[Path], escaping: Sequence[Path]
) -> None:
    def refuse(problem: str) -> SpecError:
        return SpecError.at(local.field, f"{shown(local.written_path)} {problem}")

    if local.text.startswith(PREFIX):
        raise refuse("is an upload. Name a file in the repository.")
    real = Path(os.path.realpath(path))
    # A virtual environment's Python is a link out. Allow that only in an operator's folder.
    operator_owned = not path.is_relative_to(checkout) and _within(path.parent, allowed[1:])
    if not (_within(path, allowed) or (operator_owned and is_interpreter(local, path))):
        raise refuse("leads out of the repository, and is not in PARITY_ALLOWED_FOLDERS.")
    if not os.path.exists(path):  # noqa: PTH110 (never raises)
        raise refuse("is not in this commit." if path.is_relative_to(checkout) else "is missing.")
    for link in escaping:
        if link.parent.resolve().is_relative_to(real):
            inner = str(link.relative_to(checkout))
            raise refuse(f"holds the link {shown(inner)}, which leads out of the repository.")


def _links(checkout: Path) -> Iterator[Path]:
    for folder, folders, files in os.walk(checkout):
        yield from filter(Path.is_symlink, (Path(folder, name) for name in (*folders, *files)))


def _within(path: Path, folders: Sequence[Path]) -> bool:
    real = Path(os.path.realpath(path))
    return any(real.is_relative_to(folder) for folder in folders)
