from functools import partial

import pytest

import parity


@pytest.fixture(scope="module", autouse=True)
def _measure_differences_only_where_that_is_tested(request):
    """It would add seconds to each diagnosed failure."""
    with pytest.MonkeyPatch.context() as patch:
        if request.path.parent.name != "accepted":
            patch.setattr("parity.diagnosis.diagnoser.measure_difference", lambda *_: None)
        yield


@pytest.fixture
def compare():
    """`parity.compare` without the diagnosis, which has tests of its own."""
    return partial(parity.compare, diagnose=False)
