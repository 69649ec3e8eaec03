"""Copies what a spec names on this disk into a reproduction."""

import ast
import shutil
from collections.abc import Iterator
from pathlib import Path

from parity.repro.loading import CODE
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
    for source, relative in _imported(scripts):
        _copy(source, folder / CODE / relative)
    return (with_paths(spec, paths) if paths else spec), outside


def _copy(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)


def _imported(scripts: list[Path]) -> Iterator[tuple[Path, Path]]:
    """The user's own modules that `scripts` import, from beside them or from the working directory.
    Nothing else there is taken, since the bundle is meant to be sent to others."""
    roots = [*(script.parent for script in scripts), Path.cwd()]
    pending, seen = [(script, "") for script in scripts], set[str]()
    while pending:
        for name in set(_imports(*pending.pop())) - seen:
            seen.add(name)
            stem = Path(*name.split("."))
            files = (stem.with_name(f"{stem.name}.py"), stem / "__init__.py")
            found = ((root, file) for root in roots for file in files if (root / file).is_file())
            if stem.parts[0] != "parity" and (first := next(found, None)):
                root, file = first
                pending.append((root / file, ".".join(file.parent.parts)))
                yield root / file, file


def _imports(script: Path, package: str) -> Iterator[str]:
    """Every module that it may import, with the packages above each."""
    try:
        nodes = list(ast.walk(ast.parse(script.read_bytes())))
    except (SyntaxError, ValueError):  # It was never imported, then.
        return
    for node in nodes:
        base: list[str] = []
        if isinstance(node, ast.ImportFrom):
            above = package.split(".") if package and node.level else []
            base = [*above[: len(above) - node.level + 1], *filter(None, [node.module])]
        if isinstance(node, ast.Import | ast.ImportFrom):
            for alias in node.names:
                parts = ".".join([*base, alias.name]).split(".")
                yield from (".".join(parts[: n + 1]) for n in range(len(parts)))
