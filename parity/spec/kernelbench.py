"""Finds KernelBench's tasks and solutions in files and folders, and pairs them as specs."""

import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from parity.core.errors import SpecError

# Not parsed, so that a solution with a syntax error is still run, and gets its error.
_SOLUTION = re.compile(
    rb"^(\xef\xbb\xbf)?(class +ModelNew\b|ModelNew *=|from .* import .*\bModelNew\b)", re.M
)
_TASK = re.compile(rb"^(\xef\xbb\xbf)?(class +Model\b|Model *=)", re.M)
# How KernelBench names a generated kernel. Its task is levelN/PROBLEM_name.py.
_GENERATED = re.compile(r"level_(\d+)_problem_(\d+)_")
_ROLE_WORDS = {
    "task",
    "ref",
    "reference",
    "model",
    "mine",
    "new",
    "kernel",
    "solution",
    "candidate",
}


def pair_files(first: Path, second: Path | None) -> tuple[list[dict[str, Any]], list[Path]]:
    """A spec for each solution, and the tasks that have none. `first` has the tasks and, without
    `second`, the solutions too. Each is a file or a folder."""
    tasks = _find(first, is_solution=False)
    solutions = _find(second or first, is_solution=True)
    pairs = {solution: _task_of(solution, tasks) for solution in solutions}
    specs: list[dict[str, Any]] = [
        {"model": {"kernelbench": str(task)}, "candidate": {"kernelbench": str(solution)}}
        for solution, task in pairs.items()
    ]
    for spec, solution in zip(specs if specs[1:] else (), pairs, strict=False):
        spec["name"] = solution.relative_to(second or first).as_posix()
    return specs, [task for task in tasks if task not in pairs.values()]


def _find(path: Path, *, is_solution: bool) -> list[Path]:
    def has_role(file: Path) -> bool:
        source = file.read_bytes()
        if _SOLUTION.search(source):
            return is_solution
        return not is_solution and bool(_TASK.search(source)) and b"get_inputs" in source

    if not os.path.isdir(path):  # noqa: PTH112 (never raises)
        return [path]
    files = (
        file
        for file in sorted(path.rglob("*.py"))
        if not any(part.startswith(".") for part in file.relative_to(path).parts)
    )
    if found := list(filter(has_role, files)):
        return found
    wanted = "ModelNew" if is_solution else "Model and get_inputs"
    raise SpecError.at("", f"No Python file in {path} has {wanted}. Name a spec, or such a folder.")


def _task_of(solution: Path, tasks: Sequence[Path]) -> Path:
    beside = [task for task in tasks if task.parent == solution.parent]
    for found in (beside, _by_number(solution, tasks), _by_name(solution, beside or tasks), tasks):
        if len(found) == 1:
            return found[0]
    raise SpecError.at(
        "",
        f"It is not clear which task {solution} solves. Start its name with the task's, or put the "
        "two in a folder of their own.",
    )


def _by_number(solution: Path, tasks: Sequence[Path]) -> list[Path]:
    if (numbers := _GENERATED.match(solution.name)) is None:
        return []
    level, problem = numbers.groups()
    return [
        task
        for task in tasks
        if task.name.startswith(f"{problem}_")
        and re.findall(r"level_?(\d+)", task.absolute().parent.name) in ([], [level])
    ]


def _by_name(solution: Path, tasks: Sequence[Path]) -> list[Path]:
    """Those with the longest name that the solution's starts with; then, the same folder's name."""

    def words(file: Path) -> list[str]:
        return [word for word in re.split(r"[\W_]+", file.stem.lower()) if word not in _ROLE_WORDS]

    own = words(solution)
    scores = {
        task: (len(words(task)), task.parent.name == solution.parent.name)
        for task in tasks
        if own[: len(words(task))] == words(task)
    }
    return [task for task, score in scores.items() if score == max(scores.values())]
