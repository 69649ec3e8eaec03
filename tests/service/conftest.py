from pathlib import Path

import pytest
from parity_service.settings import Settings
from parity_service.startup import open_service

from tests.programs import require
from tests.service.harness import CANDIDATES, SECRET_KEY, Server
from tests.service.postgres import Postgres

OWN_EXAMPLE = Path(__file__).parents[2] / "examples/own"


@pytest.fixture(scope="session")
def server(tmp_path_factory):
    """One tokenless server with its worker, for every test that leaves it as it found it."""
    folders = f"{CANDIDATES},{OWN_EXAMPLE}"
    with Server(tmp_path_factory.mktemp("server"), allowed_folders=folders) as running:
        yield running


@pytest.fixture(scope="session")
def postgres():
    with Postgres(require("postgres")) as running:
        yield running


@pytest.fixture(params=["sqlite", "postgres"])
def store(request, tmp_path):
    """An empty service on each database, in this process and with no worker."""
    url = request.getfixturevalue("postgres").new_database() if request.param != "sqlite" else None
    keys = [SECRET_KEY] if url else []
    service = open_service(Settings(data_dir=tmp_path / "data", database_url=url, secret_key=keys))
    yield service
    service.database.engine.dispose()
