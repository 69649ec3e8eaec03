import pytest


@pytest.fixture(autouse=True)
def _as_in_a_new_process(monkeypatch):
    """Otherwise each job with a candidate of its own would wait for another process."""
    monkeypatch.setattr("parity.guard.reference_guard.ReferenceGuard.code_was_loaded", False)
