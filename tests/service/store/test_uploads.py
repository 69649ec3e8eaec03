"""Uploads that do not fit, or do not finish."""

import io
import os
from datetime import timedelta
from pathlib import Path

import psutil
import pytest
import sqlalchemy as sa
from parity_service.errors import ApiError
from parity_service.jobs.attachments import MAX_BYTES, store_files
from parity_service.jobs.retention import delete_abandoned_uploads
from parity_service.jobs.submission import Submission, submit
from parity_service.store.columns import now
from parity_service.store.tables import upload_chunks, uploads
from parity_service.store.uploads import CHUNK_BYTES, delete_unfinished, fetch_upload, store_upload

from parity.spec.loading import specs_from_data
from tests.programs import require
from tests.service import harness
from tests.service.harness import TINY, Server, eventually

CONTENT = os.urandom(3 * CHUNK_BYTES)


class Interrupted(io.BytesIO):
    """Calls `event` once two chunks are stored."""

    def __init__(self, event):
        super().__init__(CONTENT)
        self.event = event

    def read(self, size):
        if self.tell() == 2 * CHUNK_BYTES:
            self.event()
        return super().read(size)


def chunks(service):
    with service.database.read() as connection:
        return connection.scalar(sa.select(sa.func.count()).select_from(upload_chunks))


def test_an_upload_that_fails_leaves_no_chunk(store):
    def fail():
        assert chunks(store) == 2
        raise OSError

    with pytest.raises(OSError):
        store_upload(store.database, Interrupted(fail), "a")
    assert chunks(store) == 0


def test_an_upload_whose_chunks_were_deleted_meanwhile_is_not_taken_for_whole(store, tmp_path):
    file = Interrupted(lambda: delete_unfinished(store.database, sa.true()))
    with pytest.raises(ApiError, match="Send it again"):
        store_upload(store.database, file, "a")
    upload = store_upload(store.database, io.BytesIO(CONTENT), "a")
    assert fetch_upload(store.database, upload.id, tmp_path).read_bytes() == CONTENT


def test_a_killed_requests_chunks_go_within_minutes_and_no_others(store):
    for name in ("whole", "killed", "arriving"):
        store_upload(store.database, io.BytesIO(name.encode()), name)
    with store.database.write() as connection:
        connection.execute(uploads.update().where(uploads.c.name != "whole").values(sha256=None))
        silent = uploads.update().where(uploads.c.name != "arriving")
        connection.execute(silent.values(used_at=now() - timedelta(minutes=3)))
    delete_abandoned_uploads(store)
    with store.database.read() as connection:
        assert sorted(connection.scalars(sa.select(uploads.c.name))) == ["arriving", "whole"]
    assert chunks(store) == 2


def test_attachments_are_taken_up_to_their_limit_however_they_arrive(store):
    half, specs = bytes(MAX_BYTES // 2), specs_from_data([TINY])
    with pytest.raises(ApiError, match="16,777,217 bytes"):
        store_files(store, [("a.py", half), ("b.py", half + b"x")])
    assert chunks(store) == 0
    files = store_files(store, [("a.py", half), ("b.py", half)])
    assert submit(store, Submission(specs=specs, files=files)).state == "queued"
    with pytest.raises(ApiError, match="16,777,217 bytes"):
        submit(store, Submission(specs=specs, files=files | store_files(store, [("c.py", b"x")])))


@pytest.mark.long
def test_a_full_disk_is_not_ready_and_an_upload_that_would_fill_it_is_refused(
    tmp_path, monkeypatch
):
    small_disk = ["--dev-bind", "/", "/", "--size", str(40 * 2**20), "--tmpfs", tmp_path / "data"]
    command = [require("bwrap"), "--die-with-parent", *small_disk, *harness.PARITY]
    monkeypatch.setattr(harness, "PARITY", command)
    with Server(tmp_path, "--no-worker") as server:
        refused = server.http.post("/v1/uploads", content=os.urandom(50 * 2**20))
        assert (refused.status_code, refused.json()["code"]) == (507, "disk-full")
        assert server.http.post("/v1/uploads", content=CONTENT).status_code == 201

        (inside,) = psutil.Process(server.process.pid).children()
        filler = Path(f"/proc/{inside.pid}/root{tmp_path}/data/filler")
        with pytest.raises(OSError, match="No space"):
            filler.write_bytes(bytes(40 * 2**20))
        eventually(lambda: not server.is_ready())
        answer = server.http.get("/readyz")
        assert (answer.status_code, answer.json()["code"]) == (503, "disk-full")
        assert server.http.get("/healthz").status_code == 200
        filler.unlink()
        assert server.is_ready()
