"""Writes a database and a report as this release stores them, for later releases to open:

    python -m tests.service.store.make_released tests/service/store/released/VERSION

Add a folder for each release that changes either format, and never regenerate a released one.
"""

import gzip
import json
import sqlite3
import sys
import tempfile
from contextlib import closing
from pathlib import Path

from tests.service.harness import FAILING, TINY, Server


def main(target):
    target.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder:
        with Server(folder) as server:
            tags = {"repository": "acme/kernels", "commit": "c0ffee", "branch": "main"}
            server.run({**TINY, "name": "passed", "checks": ["forward", "memory", "speed"]}, **tags)
            failed = server.run([{**TINY, "name": "sound"}, {**FAILING, "name": "faulty"}])
            cancelled = server.submit({**TINY, "name": "cancelled"}, label="nobody")
            server.http.post(f"/v1/jobs/{cancelled}/cancel")
        with Server(folder, "--no-worker") as server:
            server.submit({**TINY, "name": "queued"})
            server.http.post("/v1/uploads?name=inputs.npz", content=b"uploaded bytes")
        copy = Path(folder) / "copy.db"
        with closing(sqlite3.connect(Path(folder) / "data/parity.db")) as database:
            database.execute("VACUUM INTO ?", [str(copy)])
        (target / "parity.db.gz").write_bytes(gzip.compress(copy.read_bytes(), mtime=0))
    (target / "report.json").write_text(json.dumps(failed["report"]) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
