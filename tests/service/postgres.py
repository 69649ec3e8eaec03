"""A private Postgres server."""

import os
import pwd
import secrets
import shutil
import subprocess
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

from tests.service.harness import free_port


class Postgres:
    def __init__(self, program):
        self._programs = Path(program).resolve().parent
        # Postgres refuses root, and another user cannot enter pytest's folders.
        self._folder = Path(tempfile.mkdtemp(prefix="parity-postgres-"))
        self._data = self._folder / "data"
        self._user = pwd.getpwnam("nobody") if os.geteuid() == 0 else None
        self.port, self.password = free_port(), secrets.token_hex(12)

    def __enter__(self):
        (self._folder / "password").write_text(self.password)
        (self._folder / "password").chmod(0o644)
        if self._user:
            os.chown(self._folder, self._user.pw_uid, self._user.pw_gid)
        access = ("--username=parity", "--pwfile=password", "--auth=scram-sha-256")
        self._run("initdb", "--no-sync", "--encoding=UTF8", "--locale=C", *access, self._data)
        self.start()
        return self

    def __exit__(self, *_):
        self.crash()
        shutil.rmtree(self._folder)

    def start(self):
        options = f"-p {self.port} -h 127.0.0.1 -k ''"
        self._run("pg_ctl", "start", "-w", "-t120", "-D", self._data, "-l", "log", "-o", options)

    def crash(self):
        """Stop without a checkpoint, so that the next start has to recover."""
        self._run("pg_ctl", "stop", "-m", "immediate", "-D", self._data, check=False)

    def forbid_writes(self):
        """As a full disk does, until the next start."""
        for process in self._processes():
            self._run(shutil.which("prlimit"), f"--pid={process.pid}", "--fsize=1", check=False)

    @contextmanager
    def frozen(self):
        """Its connections stay open, and nothing answers on them."""
        stopped = []
        try:
            for process in self._processes():
                with suppress(psutil.NoSuchProcess):
                    process.suspend()
                    stopped.append(process)
            yield
        finally:
            for process in stopped:
                with suppress(psutil.NoSuchProcess):
                    process.resume()

    def cut_connections(self):
        others = "backend_type = 'client backend' AND pid <> pg_backend_pid()"
        query = f"SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE {others}"
        self._run("psql", "-h127.0.0.1", f"-p{self.port}", "-Uparity", "-c", query, "postgres")

    def _processes(self):
        yield (main := psutil.Process(int((self._data / "postmaster.pid").read_text().split()[0])))
        yield from main.children()

    def new_database(self):
        """The URL of an empty database."""
        name = f"parity_{secrets.token_hex(4)}"
        self._run("createdb", "-h127.0.0.1", f"-p{self.port}", "-Uparity", name)
        return f"postgresql://parity:{self.password}@127.0.0.1:{self.port}/{name}"

    def _run(self, program, *arguments, check=True):
        user = self._user
        done = subprocess.run(
            [self._programs / program, *arguments],
            cwd=self._folder,
            env={"PATH": os.environ["PATH"], "PGPASSWORD": self.password},
            capture_output=True,
            text=True,
            **({"user": user.pw_uid, "group": user.pw_gid, "extra_groups": []} if user else {}),
        )
        assert not (check and done.returncode), done.stdout + done.stderr
