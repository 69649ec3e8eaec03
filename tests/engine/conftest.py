from functools import partial

import pytest

import parity


@pytest.fixture
def compare():
    """`parity.compare` without the diagnosis, which has tests of its own."""
    return partial(parity.compare, diagnose=False)
