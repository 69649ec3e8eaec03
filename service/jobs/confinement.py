"""Keeps a submitted spec's code and files inside the allowed folders, and its calls to the
allowed hosts."""

import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path

from parity.core.errors import SpecError, shown
from parity.spec.cases import Case
from parity.spec.paths import LocalPath, addresses, anchored, local_paths, with_paths
from parity.spec.schema import Spec

from ..hosts import host_and_port, is_listed
from ..store.uploads import PREFIX


def check_paths(specs: Sequence[Spec], folders: Sequence[Path], *, exist: bool) -> list[LocalPath]:
    """Raise `SpecError` for a path outside `folders`; return those that name uploads."""
    start = _start(folders)
    uploaded = []
    for local in local_paths(specs, start):
        if local.text.startswith(PREFIX) and not local.is_code:
            uploaded.append(local)
        elif not _inside(local, start, folders):
            raise SpecError.at(local.field, _refusal(local, folders))
        elif exist and not os.path.exists(local.under(start)):  # noqa: PTH110 (never raises)
            raise SpecError.at(
                local.field,
                f"There is nothing at {local.under(start)}. A relative path starts from {start}.",
            )
    return uploaded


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
        for local in check_paths(specs, folders, exist=True)
    }
    return [anchored(with_paths(spec, paths) if paths else spec, start) for spec in specs]


def _start(folders: Sequence[Path]) -> Path:
    # With no folders, use one that holds nothing, so that a bare model name always means the hub.
    return folders[0].expanduser().absolute() if folders else Path(os.devnull)


def is_interpreter(local: LocalPath, path: Path) -> bool:
    return local.is_code and path.name.startswith("python") and path.suffix != ".py"


def _inside(local: LocalPath, start: Path, folders: Sequence[Path]) -> bool:
    try:
        path = local.under(start)
        # A virtual environment's Python is a link that leads out of it, so check its folder.
        real = Path(os.path.realpath(path.parent if is_interpreter(local, path) else path))
    except (OSError, ValueError):
        return False
    return any(real.is_relative_to(folder.expanduser().resolve()) for folder in folders)


def _refusal(local: LocalPath, folders: Sequence[Path]) -> str:
    what = "Python code" if local.is_code else "a local path"
    listed = ", ".join(map(str, folders)) or "none are listed"
    other = "use `parity run`" if local.is_code else "send the file to POST /v1/uploads"
    return (
        f"{shown(local.text)} is {what} outside the folders that a job may use ({listed}). "
        f"Have its folder added with `parity serve --allow` or PARITY_ALLOWED_FOLDERS, or {other}."
    )
