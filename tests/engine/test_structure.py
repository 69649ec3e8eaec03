"""Rules about the source that import-linter cannot state."""

import doctest
import re
from pathlib import Path

import parity.library
from parity.core.registry import CANDIDATES, MODELS

ROOT = Path(__file__).parents[2]
SOURCES = {
    path.relative_to(ROOT).as_posix(): path.read_text()
    for folder in ("parity", "service")
    for path in (ROOT / folder).rglob("*.py")
}


def files_with(pattern):
    return {name for name, text in SOURCES.items() if re.search(pattern, text)}


def test_private_torch_interfaces_are_used_in_one_file():
    assert files_with(r"\btorch(\.\w+)*\._(?!_)") == {"parity/sides/torch/internals.py"}


def test_no_code_outside_a_models_or_candidates_folder_tests_its_name():
    names = "|".join(map(re.escape, [*MODELS, *CANDIDATES]))
    found = files_with(rf'(\.name|\.model|model_name) ([=!]=|(not )?in) \(?"({names})"')
    assert {name for name in found if not re.match("parity/(models|candidates)/", name)} == set()


def test_the_examples_in_the_librarys_docstrings_work():
    failed, tried = doctest.testmod(parity.library)
    assert tried > 0 == failed


def test_only_the_sides_define_torch_modes():
    found = files_with(r"__torch_(dispatch|function)__")
    assert {name for name in found if not name.startswith("parity/sides/")} == set()
