"""Finds the user's own modules that some scripts import, without running them."""

import ast
from collections.abc import Iterator, Sequence
from pathlib import Path


def imported(scripts: Sequence[Path], roots: Sequence[Path]) -> Iterator[tuple[Path, Path]]:
    """Each module's file, with its path from the first of `roots` that has it."""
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
