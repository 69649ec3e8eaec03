import io
import json
from datetime import timedelta

import pytest
import sqlalchemy as sa
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from parity_service.access import tokens
from parity_service.access.scopes import Scope
from parity_service.errors import SetupError
from parity_service.jobs import lifecycle, queries
from parity_service.jobs.retention import prune
from parity_service.jobs.submission import Submission, submit
from parity_service.settings import Settings
from parity_service.startup import open_service
from parity_service.store.backup import back_up, restore
from parity_service.store.columns import now
from parity_service.store.tables import cases, jobs, metadata, uploads
from parity_service.store.uploads import fetch_upload, store_upload

from parity import Report
from parity.spec.loading import specs_from_data
from tests.service.harness import SECRET_KEY, TINY, Server
from tests.service.store.releases import RELEASES, unpack


def post(service):
    return submit(service, Submission(specs=specs_from_data([TINY])))


def test_the_migrations_make_the_tables_that_the_code_expects(store):
    with store.database.read() as connection:
        assert compare_metadata(MigrationContext.configure(connection), metadata) == []


def test_a_database_from_a_later_release_is_refused(store):
    with store.database.write() as connection:
        connection.execute(sa.text("INSERT INTO alembic_version VALUES ('9999')"))
    with pytest.raises(SetupError, match="later release"):
        store.database.migrate()


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_report_is_still_read_and_shown(release):
    report = Report.model_validate_json((release / "report.json").read_text())
    assert [case.verdict for case in report.cases] == ["pass", "fail"]
    assert report.cases[1].failures[0].ratio > 1
    assert str(report).startswith("FAIL")


@pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)
def test_a_released_database_is_still_served_and_its_queued_job_runs(release, tmp_path):
    unpack(release, tmp_path / "data")
    with Server(tmp_path) as server:
        listed = server.http.get("/v1/jobs").json()["jobs"]
        found = {job["name"]: server.finished(job["id"]) for job in listed}
    if release != RELEASES[0]:
        assert found.pop("acme/Kernels-1")["verdict"] == "pass"
    outcomes = {name: job["verdict"] or job["state"] for name, job in found.items()}
    assert outcomes == {
        "passed": "pass",
        "sound, faulty": "fail",
        "cancelled": "cancelled",
        "queued": "pass",
    }
    assert found["passed"]["commit"] == "c0ffee"
    assert found["sound, faulty"]["report"] == json.loads((release / "report.json").read_text())


def test_a_backup_carries_everything_to_either_database_and_back(store, tmp_path):
    folder, keys = unpack(RELEASES[-1], tmp_path / "original"), [SECRET_KEY]
    original = open_service(Settings(data_dir=folder, secret_key=keys))
    token = tokens.create_token(original.database, "ci", Scope.SUBMIT)
    assert back_up(original.database, tmp_path / "first.db") == 5
    assert restore(store.database, tmp_path / "first.db") == 5
    assert back_up(store.database, tmp_path / "second.db") == 5
    final = open_service(Settings(data_dir=tmp_path / "final"))
    restore(final.database, tmp_path / "second.db")

    with original.database.read() as before, final.database.read() as after:
        for table in metadata.sorted_tables:
            kept = (column for column in table.c if column.name != "workflow_id")
            query = sa.select(*kept).order_by(*table.primary_key)
            assert after.execute(query).all() == before.execute(query).all(), table
        assert tokens.token_caller(after, token).name == "ci"
        upload_id = after.scalar(sa.select(uploads.c.id))
    assert fetch_upload(final.database, upload_id, tmp_path).read_bytes() == b"uploaded bytes"
    assert post(store).number == 6
    with pytest.raises(SetupError, match="not empty"):
        restore(store.database, tmp_path / "first.db")
    with pytest.raises(SetupError, match="overwrites nothing"):
        back_up(store.database, tmp_path / "first.db")


def test_a_truncated_backup_is_refused(tmp_path):
    service = open_service(Settings(data_dir=tmp_path / "data"))
    back_up(service.database, path := tmp_path / "backup.db")
    path.write_bytes(path.read_bytes()[:-8192])
    with pytest.raises(SetupError, match="damaged"):
        restore(service.database, path)


def test_retention_removes_only_what_is_old_and_finished(store):
    store_upload(store.database, io.BytesIO(b"x"), None)
    old, recent, waiting = (post(store).id for _ in range(3))
    report = Report.model_validate_json((RELEASES[-1] / "report.json").read_text())
    long_ago = now() - timedelta(days=10)
    for job_id in (old, recent):
        lifecycle.cancel(store, job_id)
    with store.database.write() as connection:
        lifecycle.store_cases(connection, old, report.cases)
        connection.execute(jobs.update().values(created_at=long_ago))
        connection.execute(jobs.update().where(jobs.c.id == old).values(finished_at=long_ago))
        connection.execute(uploads.update().values(used_at=long_ago))

    assert prune(store, days=7) == (1, 0)  # The waiting job may still need the upload.
    lifecycle.cancel(store, waiting)
    assert prune(store, days=7) == (0, 1)
    with store.database.read() as connection:
        assert [j.id for j in queries.list_jobs(connection, [])] == [
            waiting,
            recent,
        ]
        assert connection.execute(cases.select()).all() == []


def test_revoking_a_token_ends_its_sessions_and_does_not_open_the_service(store):
    token = tokens.create_token(store.database, "only", Scope.READ)
    assert tokens.open_session(store.database, "parity_wrong") is None
    session = tokens.open_session(store.database, token)
    with store.database.read() as connection:
        assert tokens.session_caller(connection, session).scope == Scope.READ
    tokens.revoke_token(store.database, "only")
    with store.database.read() as connection:
        assert tokens.session_caller(connection, session) is None
        assert tokens.tokens_in_use(connection)
