import sys

import pytest


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    """Otherwise each job with a candidate of its own would wait for another process."""
    guard = "parity.guard.reference_guard.ReferenceGuard"
    monkeypatch.setattr(f"{guard}.code_was_loaded", False)
    monkeypatch.setattr(f"{guard}.reference_was_changed", False)
    yield
    # No test in this process changes a reference, so this would be a needless second run.
    assert not sys.modules["parity.guard.reference_guard"].ReferenceGuard.reference_was_changed


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "browser" in item.fixturenames:
            item.add_marker(pytest.mark.long)
