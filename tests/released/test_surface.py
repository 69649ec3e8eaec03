"""A program written against a release keeps working."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.released.surface import surface

HERE = Path(__file__).parent


@pytest.mark.parametrize("release", sorted(HERE.glob("*.txt")), ids=lambda path: path.stem)
def test_every_released_name_key_flag_and_route_is_still_there(release):
    assert set(release.read_text().splitlines()) - set(surface()) == set()


def test_a_plug_in_written_for_the_first_release_still_works():
    """It uses every entry-point group, and each import path that the first manual named."""
    folder = HERE / "plug_in"
    ran = subprocess.run(
        [sys.executable, folder / "uses_it.py"],
        env={**os.environ, "PYTHONPATH": os.pathsep.join([str(folder), *sys.path])},
        capture_output=True,
        text=True,
    )
    assert ran.returncode == 0, ran.stderr
