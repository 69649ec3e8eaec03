"""Keeps a submitted spec's code and files inside the allowed folders, and its calls to the
allowed hosts."""

import os
import posixpath
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from parity.core.errors import SpecError, shown, unknown_name
from parity.spec.cases import Case, expand
from parity.spec.paths import LocalPath, addresses, anchored, local_paths, paths_of, with_paths
from parity.spec.schema import Spec

from ..hosts import host_and_port, is_listed
from ..store.records import Offer
from ..store.uploads import PREFIX
from .needs import Access


def check_paths(
    cases: Sequence[Case], folders: Sequence[Path], *, exist: bool, attached: Collection[str] = ()
) -> list[LocalPath]:
    """Raise `SpecError` for a path outside `folders`; return those that name uploads. With
    `attached` files, every relative path must be one of those."""
    start = _start(() if attached else folders)
    uploaded = []
    for local in paths_of(cases, start):
        if _is_upload(local):
            uploaded.append(local)
        elif attached and _is_relative(local):
            name = posixpath.normpath(local.written_path)
            if not any(each == name or each.startswith(f"{name}/") for each in attached):
                raise SpecError.at(local.field, unknown_name("attached file", name, attached))
        elif not _inside(local, start, folders):
            raise SpecError.at(local.field, _refusal(local, folders))
        elif exist and not os.path.exists(local.under(start)):  # noqa: PTH110 (never raises)
            raise SpecError.at(
                local.field,
                f"There is nothing at {local.under(start)}. A relative path starts from {start}.",
            )
    return uploaded


def access_needed(
    cases: Sequence[Case],
    start: Path | None,
    offers: Sequence[Offer],
    folders: Sequence[Path],
    *,
    uploads: bool = False,
) -> Access:
    """For cases that have been checked. Relative paths start at the allowed folder `start`, or
    else among the job's own files."""
    paths = [each for each in paths_of(cases, start or _start(())) if not _is_upload(each)]
    first = None
    if start is not None and any(map(_is_relative, paths)):
        # Workers may have the same files under another path.
        first = str(start) if any(offer.folders[:1] == [str(start)] for offer in offers) else ""
    return Access(
        paths=sorted({str(_as_allowed(each, folders)) for each in paths if not _is_relative(each)}),
        start=first,
        hosts=sorted({host_and_port(url) or "" for url in addresses(cases)}),
        uploads=uploads,
    )


def _as_allowed(local: LocalPath, folders: Sequence[Path]) -> Path:
    """Where it leads, if it is only through a link that it lies in one of the folders."""
    path = local.under(Path())
    if any(path.is_relative_to(folder.expanduser().absolute()) for folder in folders):
        return path
    return _real(local, path) if _inside(local, Path(), folders) else path


def _real(local: LocalPath, path: Path) -> Path:
    # A virtual environment's Python is a link that leads out of it, so its folder counts.
    return Path(os.path.realpath(path.parent if is_interpreter(local, path) else path))


def _is_upload(local: LocalPath) -> bool:
    return local.text.startswith(PREFIX) and not local.is_code


def _is_relative(local: LocalPath) -> bool:
    return not local.written_path.startswith(("/", "~"))


def check_hosts(cases: Sequence[Case], allowed: Sequence[str]) -> None:
    for url, field in addresses(cases).items():
        if not is_listed(address := host_and_port(url) or "", allowed):
            raise SpecError.at(
                field,
                f"A job may not call {shown(address or url)}. Have it added to "
                "PARITY_ALLOWED_HOSTS, or use `parity run`.",
            )


def localize_specs(
    specs: Sequence[Spec],
    only: Collection[int] | None,
    folders: Sequence[Path],
    fetch: Callable[[str], Path],
) -> list[Spec]:
    """Check paths, make them absolute and fetch uploads, to run the cases in `only` here."""
    start = _start(folders)
    if not local_paths(specs, start, only):
        return list(specs)
    paths = {
        (local.field.rpartition(".")[2], local.text): str(fetch(local.text.removeprefix(PREFIX)))
        for local in check_paths(expand(specs), folders, exist=True)
    }
    return [anchored(with_paths(spec, paths) if paths else spec, start) for spec in specs]


def _start(folders: Sequence[Path]) -> Path:
    # With no folders, use one that holds nothing, so that a bare model name always means the hub.
    return folders[0].expanduser().absolute() if folders else Path(os.devnull)


def is_interpreter(local: LocalPath, path: Path) -> bool:
    return local.is_code and path.name.startswith("python") and path.suffix != ".py"


def _inside(local: LocalPath, start: Path, folders: Sequence[Path]) -> bool:
    try:
        real = _real(local, local.under(start))
    except (OSError, ValueError):
        return False
    return any(real.is_relative_to(folder.expanduser().resolve()) for folder in folders)


def _refusal(local: LocalPath, folders: Sequence[Path]) -> str:
    what = "Python code" if local.is_code else "a local path"
    listed = ", ".join(map(str, folders)) or "none are listed"
    other = (
        "attach the file, as `parity submit` does"
        if local.is_code
        else "send the file to POST /v1/uploads"
    )
    return (
        f"{shown(local.text)} is {what} outside the folders that a job may use ({listed}). "
        f"Have its folder added with `parity serve --allow` or PARITY_ALLOWED_FOLDERS, or {other}."
    )
