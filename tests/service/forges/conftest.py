import pytest
from parity_service.settings import Settings
from parity_service.startup import open_service

from tests.service.forges.mocks import MockForge
from tests.service.forges.projects import SECRET
from tests.service.forges.stores import CALLBACK_SECRET, store_of
from tests.service.harness import Server


@pytest.fixture
def mock(tmp_path):
    """Every test ends with the forge's rules unbroken."""
    with MockForge(tmp_path / "forge") as running:
        yield running
    assert running.violations == []


@pytest.fixture
def service(tmp_path):
    """A store of this test's own, on which nothing runs by itself."""
    opened = open_service(Settings(data_dir=tmp_path / "data", database_url=None))
    yield opened
    opened.database.engine.dispose()


@pytest.fixture(scope="session")
def gate(tmp_path_factory):
    """A server with its worker, and with hooks and callbacks on. `store` is its database."""
    folder = tmp_path_factory.mktemp("gate")
    (folder / "shared").mkdir()
    settings = {"callback_hosts": "127.0.0.1", "callback_secret": CALLBACK_SECRET}
    with Server(
        folder, webhook_secret=SECRET, allowed_folders=folder / "shared", **settings
    ) as running:
        running.store = store_of(running)
        yield running
