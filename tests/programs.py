"""Outside programs that some tests need: a browser, a database server, a forge."""

import os
import shutil

import pytest


def require(program):
    """The program's path. Without it the test is skipped, except in CI, where it fails."""
    if path := shutil.which(program):
        return path
    reason = f"{program} is not on PATH; .ci/run shows how to install it"
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)
