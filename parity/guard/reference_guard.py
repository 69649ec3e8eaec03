"""Observes a job's references before any candidate is loaded, and notices if they change."""

import ast
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from parity.comparison.from_spec import CaseGroup
from parity.core.user_code import load_function
from parity.guard.clean_process import CleanProcess
from parity.guard.observation import Observation, is_unchanged, observe
from parity.report.progress import Progress
from parity.sides.isolation import isolated
from parity.sides.process import peer
from parity.spec.cases import Case, expand
from parity.spec.paths import candidate_code
from parity.spec.schema import PythonModel, Spec

#: By the first case of each group, two observations; or None for a reference that runs elsewhere.
_Before = dict[int, tuple[Observation, Observation] | None]


def runs_apart(case: Case) -> bool:
    """Whether the candidate gets a process of its own from the start."""
    untrusted = peer.provided is not None and bool(candidate_code(case))
    return untrusted or bool(case.candidate.spec.kernelbench)


def loads_code_here(case: Case) -> bool:
    plug_in = not (case.candidate.implementation.build or "parity.").startswith("parity.")
    elsewhere = runs_apart(case) or case.candidate.spec.environment
    return not elsewhere and (plug_in or bool(candidate_code(case)))


def _observed(case: Case, group: CaseGroup) -> Observation:
    with isolated():
        backward = bool(case.checks.keys() & {"backward", "training"})
        return observe(group.reference, group.example, backward=backward)


def _twice(case: Case, group: CaseGroup) -> tuple[Observation, Observation] | None:
    if group.reference.environment or not group.reference.abilities.new_inputs:
        return None
    return _observed(case, group), _observed(case, group)


def _observe_groups(specs: Sequence[Spec], only: Sequence[int]) -> _Before:
    found: _Before = {}
    for case in expand(specs, only):
        with suppress(Exception), isolated():  # The case's own run will report it.
            found[case.index] = _twice(case, CaseGroup(case, Progress()))
    return found


class ReferenceGuard:
    #: Of this process: whether a candidate's code has been loaded, and has changed a reference.
    code_was_loaded = reference_was_changed = False

    def __init__(self, specs: Sequence[Spec], groups: Mapping[int, Sequence[Case]]) -> None:
        cases = [case for group in groups.values() for case in group]
        self.clean = CleanProcess()
        self._first = {number: group[0] for number, group in groups.items()}
        self._before: _Before = {}
        shared = {name: case for case in reversed(cases) for name in shared_functions(case)}
        self._needed = bool(shared) or any(map(loads_code_here, cases))
        only = [case.index for case in self._first.values()]
        for target, case in shared.items():
            ReferenceGuard.code_was_loaded = True
            with suppress(Exception), isolated():  # Not all can be pickled: a Triton kernel, say.
                self.clean.functions[target] = pickled(target, case.spec.seed)
        if not self._needed:
            return
        if ReferenceGuard.code_was_loaded:
            with suppress(Exception):
                self._before = self.clean.call(_observe_groups, specs, only)
            if self.clean.functions and len(self._before) < len(only):
                self.clean.functions = {}  # The model needs more of its file, such as an operator.
        # The first group is about to be built, and `begin` observes it.
        if rest := [index for index in only[1:] if index not in self._before]:
            self._before |= _observe_groups(specs, rest)

    def begin(self, case: Case, group: CaseGroup) -> None:
        """To be called before the case's candidate is built."""
        if self._needed and case is self._first[case.group] and case.index not in self._before:
            with suppress(Exception):
                self._before[case.index] = _twice(case, group)
        ReferenceGuard.code_was_loaded |= loads_code_here(case)

    def holds(self, case: Case, group: CaseGroup, *, ran: bool) -> bool:
        """Whether the reference is as it was. `ran` is False if the case ended in an error."""
        if not self._needed:
            return True
        if (first := self._first[case.group]).index not in self._before:
            return not ran
        if (before := self._before[first.index]) is None:
            return True
        with suppress(Exception):
            if is_unchanged(*before, _observed(first, group), group.reference.dtype):
                return True
        ReferenceGuard.reference_was_changed = True
        return False


def shared_functions(case: Case) -> list[str]:
    """The model's and the reference's `file.py:function`s that share a file with the candidate.

    Loading that file runs the candidate's set-up too. So they are pickled by value, which brings
    along the classes and globals that they use, and nothing else that the file did.
    """
    model = case.spec.model.python if isinstance(case.spec.model, PythonModel) else None
    files = {target.rpartition(":")[0] for target in candidate_code(case)}
    return [
        target
        for target in (model, case.reference.spec.python)
        if target and (file := target.rpartition(":")[0]) in files and _does_more_than_define(file)
    ]


def _does_more_than_define(file: str) -> bool:
    def only_defines(node: ast.stmt) -> bool:
        match node:
            case ast.Import(names=names):
                return all(_is_harmless(each.name) for each in names)
            case ast.ImportFrom(module=module):
                return _is_harmless(module or "")
            case ast.FunctionDef(decorator_list=[]) | ast.Expr(value=ast.Constant()) | ast.Pass():
                return True
            case ast.ClassDef(decorator_list=[], body=body):
                return all(map(only_defines, body))
            case ast.Assign(targets=[ast.Name()], value=value):
                return not any(isinstance(each, ast.Call) for each in ast.walk(value))
        return False

    with suppress(OSError, SyntaxError, ValueError):  # The case's own error will say so.
        return not all(map(only_defines, ast.parse(Path(file).read_bytes()).body))
    return False


def _is_harmless(module: str) -> bool:
    return module.partition(".")[0] in {"torch", "numpy", "transformers", *sys.stdlib_module_names}


def pickled(target: str, seed: int) -> bytes:
    torch.manual_seed(seed)  # As when the model is built.
    return _by_value(load_function(target, "model.python"))


@cache  # By a later job, the candidate may have changed the file's globals.
def _by_value(function: Callable[..., Any]) -> bytes:
    import cloudpickle

    cloudpickle.register_pickle_by_value(module := sys.modules[function.__module__])
    try:
        return bytes(cloudpickle.dumps(function))
    finally:
        cloudpickle.unregister_pickle_by_value(module)
