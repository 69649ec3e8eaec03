"""Copies what a spec names on this disk into a reproduction."""

import shutil
from pathlib import Path

from parity.repro.loading import CODE
from parity.spec.imports import imported
from parity.spec.paths import local_paths, with_paths
from parity.spec.schema import Spec


def gather(spec: Spec, folder: Path, room: int) -> tuple[Spec, list[str]]:
    """The spec with paths inside `folder`, and those that were left as they are: folders, such as
    a checkpoint's or an environment's, and files past `room` bytes. The spec must have run."""
    paths, outside, scripts = {}, [], []
    for local in local_paths([spec], Path.cwd()):
        source = local.under(Path.cwd())
        script = local.is_code and source.suffix == ".py"
        if not source.is_file() or (local.is_code and not script) or source.stat().st_size > room:
            outside.append(str(source))
            continue
        room -= source.stat().st_size
        target = folder / (CODE if script else "data") / source.name
        if target.exists() and target.read_bytes() != source.read_bytes():
            target = target.parent / local.field / source.name
        _copy(source, target)
        scripts += [source] if script else []
        suffix = local.text.removeprefix(local.written_path)
        paths[local.field.rpartition(".")[2], local.text] = (
            target.relative_to(folder).as_posix() + suffix
        )
    # Nothing else there is taken, since the bundle is meant to be sent to others.
    for source, relative in imported(scripts, [*(each.parent for each in scripts), Path.cwd()]):
        _copy(source, folder / CODE / relative)
    return (with_paths(spec, paths) if paths else spec), outside


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
