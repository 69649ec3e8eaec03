"""Jobs from a release that kept no history by case."""

import pytest
from parity_service.dashboard import queries
from parity_service.jobs.history import standings
from parity_service.jobs.queries import list_jobs
from parity_service.startup import open_service
from parity_service.store.backup import restore

from tests.service.store.test_store import RELEASES, unpack


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_released_jobs_get_their_history_and_can_be_searched(store, release, tmp_path):
    restore(store.database, unpack(release, tmp_path / "old") / "parity.db")
    database = open_service(store.settings).database
    while standings.refresh(database):
        pass
    with database.read() as connection:
        specs = queries.list_specs(connection, None, None, 99, failing=False)
        found = list_jobs(connection, queries.matching("OUTPUT.layernorm faulty"))
    database.engine.dispose()
    expected = {"passed": "pass", "sound": "pass", "faulty": "fail", "cancelled": None}
    assert expected.items() <= {spec.name: spec.verdict for spec in specs}.items()
    assert [job.name for job in found] == ["sound, faulty"]
