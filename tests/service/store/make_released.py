"""Writes a database, its backup and a report as this release stores them, for later releases:

    python -m tests.service.store.make_released tests/service/store/released/RELEASE

Add a folder for each release that changes a format, and never regenerate a released one.
"""

import gzip
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.service.forges.mocks import MockForge
from tests.service.forges.projects import SECRET, Project, any_commit
from tests.service.forges.stores import store_of
from tests.service.harness import FAILING, TINY, Server, eventually


def add_repositories(server, mock):
    """One with a commit that passed and a fork that waits; one that asked for the network."""
    store = store_of(server)
    team = Project(store, server.http, mock, secret=SECRET)
    commit = team.commit({"parity.yaml": json.dumps(TINY)})
    team.deliver(*team.push(commit))
    team.deliver(*team.request(any_commit(), fork=True))
    Project(store, server.http, mock, "gitlab", network=True, labels=["gpu"])
    eventually(lambda: "success" in team.states(commit))
    # Or whoever opens the database would send them.
    eventually(lambda: not server.http.get("/v1/hooks/messages?state=waiting").json())


def main(target):
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        with Server(folder) as server, MockForge(folder / "forge") as mock:
            tags = {"repository": "acme/kernels", "commit": "c0ffee", "branch": "main"}
            server.run({**TINY, "name": "passed", "checks": ["forward", "memory", "speed"]}, **tags)
            failed = server.run([{**TINY, "name": "sound"}, {**FAILING, "name": "faulty"}])
            cancelled = server.submit({**TINY, "name": "cancelled"}, label="nobody")
            server.http.post(f"/v1/jobs/{cancelled}/cancel")
            add_repositories(server, mock)
        with Server(folder, "--no-worker") as server:
            server.submit({**TINY, "name": "queued"})
            server.http.post("/v1/uploads?name=inputs.npz", content=b"uploaded bytes")
            server.command("backup", "backup.db").check_returncode()
        with closing(sqlite3.connect(folder / "data/parity.db")) as database:
            database.execute("VACUUM INTO ?", [str(folder / "parity.db")])
        for file in ("parity.db", "backup.db"):
            packed = gzip.compress((folder / file).read_bytes(), mtime=0)
            (target / f"{file}.gz").write_bytes(packed)
    (target / "report.json").write_text(json.dumps(failed["report"]) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
