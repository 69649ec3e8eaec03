"""Sends specs to a server, with the local files that they name."""

import os
import subprocess
import tempfile
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from parity.dumps import SUFFIXES
from parity.spec.imports import imported
from parity.spec.paths import LocalPath, local_paths, with_paths
from parity.spec.schema import Spec

from ..client import Client, Rejected
from ..errors import SetupError
from ..jobs.history.graph import HASH, LOG_COMMAND, parents_in


def send_specs(
    client: Client,
    specs: Sequence[Spec],
    folder: Path,
    extra: Sequence[Path],
    query: Mapping[str, Any],
    key: str,
) -> dict[str, Any]:
    """Returns the job. Data files are uploaded, and Python files attached with what they import.

    If the server will not take code, local code is named by its absolute path, as is any folder but
    a dump. That works if the server shares it. A path that does not exist here is left as it is.
    """
    found = {
        local: path
        for local in local_paths(specs, folder)
        if os.path.exists(path := local.under(folder))  # noqa: PTH110 (never raises)
    }
    paths = {local: _sent(client, local, path) for local, path in found.items()}
    scripts = {
        local: path for local, path in found.items() if local.is_code and path.suffix == ".py"
    }
    if not scripts:
        return client.submit(_with(specs, paths), query, key)
    top, files = _attachments(list(scripts.values()), extra, folder)
    attached = {local: _at(local, path.relative_to(top)) for local, path in scripts.items()}
    try:
        return client.submit(_with(specs, paths | attached), query, key, files)
    except Rejected as refusal:
        if refusal.status != 403:
            raise
        try:
            return client.submit(_with(specs, paths), query, key)
        except Rejected as second:
            raise SetupError(f"{refusal}\n{second}") from None


def send_parents(client: Client, folder: Path, repository: str | None, commit: str) -> bool:
    """Sends the ancestors of `commit`, from the clone that `folder` is in. False if it cannot."""
    if not HASH.fullmatch(commit):
        return False
    # For a pull request, CI may have checked out only its merge, which names it as a parent.
    command = ["git", *LOG_COMMAND, "--ignore-missing", commit, "HEAD", "--"]
    try:
        log = subprocess.run(command, cwd=folder, capture_output=True, check=True).stdout
        parents = parents_in(log.decode(errors="replace"))
        client.send_parents(repository, parents)
    except (OSError, subprocess.CalledProcessError, Rejected):
        return False
    return any(name.startswith(commit.lower()) for name in parents)


def _sent(client: Client, local: LocalPath, path: Path) -> str:
    if path.is_dir() and local.field == "candidate.dump":
        with tempfile.TemporaryDirectory() as scratch:
            archive = Path(scratch, f"{path.name}.zip")
            with zipfile.ZipFile(archive, "w") as packed:
                for file in sorted(each for each in path.rglob("*") if each.suffix in SUFFIXES):
                    # With no date in it, the same dump is the same upload.
                    name = zipfile.ZipInfo(file.relative_to(path).as_posix())
                    packed.writestr(name, file.read_bytes())
            return client.upload(archive)
    return client.upload(path) if path.is_file() and not local.is_code else _at(local, path)


def _attachments(
    scripts: Sequence[Path], extra: Sequence[Path], folder: Path
) -> tuple[Path, dict[str, Path]]:
    """The folder that holds them all and the spec, and each by its path from there."""
    for path in extra:
        if not os.path.isfile(path):  # noqa: PTH113 (never raises)
            raise SetupError(f"--attach: There is no file {path}.")
    roots = [*(script.parent for script in scripts), folder]
    modules = (path for path, _ in imported(scripts, roots))
    every = [Path(os.path.abspath(path)) for path in (*scripts, *modules, *extra)]  # noqa: PTH100
    top = Path(os.path.commonpath([os.path.abspath(folder), *(path.parent for path in every)]))  # noqa: PTH100
    return top, {path.relative_to(top).as_posix(): path for path in every}


def _at(local: LocalPath, path: Path) -> str:
    return path.as_posix() + local.text.removeprefix(local.written_path)


def _with(specs: Sequence[Spec], paths: Mapping[LocalPath, str]) -> list[dict[str, Any]]:
    replaced = {(local.field.rpartition(".")[2], local.text): text for local, text in paths.items()}
    return [(with_paths(spec, replaced) if replaced else spec).to_data() for spec in specs]
