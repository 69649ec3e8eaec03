"""Takes the reference's functions out of a file that also holds the candidate.

Loading such a file runs the candidate's set-up too. A function that is pickled by value brings
along the classes and globals that it uses, and nothing else that the file did.
"""

import ast
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from typing import Any

import torch

from parity.core.user_code import load_function
from parity.spec.cases import Case
from parity.spec.paths import candidate_code
from parity.spec.schema import PythonModel


def shared_functions(case: Case) -> list[str]:
    """The model's and the reference's `file.py:function`, where loading it may change more."""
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
