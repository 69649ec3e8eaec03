import pytest

from tests.service.harness import CANDIDATES, Server


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One tokenless server with its worker, for every test that leaves it as it found it."""
    with Server(tmp_path_factory.mktemp("server"), allowed_folders=CANDIDATES) as running:
        yield running
