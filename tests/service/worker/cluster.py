"""An API and its workers as separate processes, and a gate that holds a job in mid-run."""

import shutil
from collections import Counter

import psutil

from tests.service.harness import CANDIDATES, Process, Server, eventually, misbehaving

GATED = misbehaving("gated")
# Short, since tests wait it out; long enough that a busy machine is not taken for dead.
WORKER_TIMEOUT = 4


def is_running(pid):
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


class Gate:
    def __init__(self, folder):
        self.folder = folder
        self.settings = {"GATE": folder, "job_variables": "GATE", "allowed_folders": CANDIDATES}
        self.close()

    def close(self):
        shutil.rmtree(self.folder, ignore_errors=True)
        self.folder.mkdir()
        self.seen = []

    def open(self):
        (self.folder / "open").touch()

    def arrivals(self):
        return [tuple(map(int, f.name.split("-")[1:])) for f in self.folder.glob("started-*")]

    def next_arrival(self):
        """The ids of a job's process and of its child, once one more has reached the gate."""
        new = eventually(lambda: [each for each in self.arrivals() if each not in self.seen])
        self.seen.append(new[0])
        return new[0]


class Cluster:
    def __init__(self, folder, postgres=None):
        self.folder, self.postgres = folder, postgres
        self.gate = Gate(folder / "gate")
        self.settings = {**self.gate.settings, "worker_timeout": WORKER_TIMEOUT}
        self.settings |= {"job_memory": "1200MiB", "database_timeout": 3}
        if postgres:
            self.settings["database_url"] = postgres.new_database()
        self.api = Server(folder, "--no-worker", **self.settings)
        self.started = []

    def __enter__(self):
        self.api.start()
        return self

    def __exit__(self, *_):
        self.gate.open()
        for process in (*self.started, self.api):
            process.stop()

    @property
    def workers(self):
        return [worker for worker in self.started if worker.process.poll() is None]

    def add_worker(self, *arguments):
        worker = Process(self.folder, "worker", *arguments, **self.settings, drain_timeout=120)
        self.started.append(worker.launch())
        return worker

    def keep(self, count):
        """Have at least this many workers taking jobs, and no others listed."""
        for _ in range(count - len(self.workers)):
            self.add_worker()
        for worker in self.workers:
            worker.wait_until_ready()

        def all_heard():
            listed = self.api.http.get("/v1/workers").json()
            return [row["live"] for row in listed] == [True] * len(self.workers)

        eventually(all_heard)

    def owner(self, pid):
        ancestors = {process.pid for process in psutil.Process(pid).parents()}
        return next(worker for worker in self.workers if worker.process.pid in ancestors)

    def events(self, job_id):
        """How often the workers logged each first word, such as Started or Ended, for the job."""
        lines = (line for w in self.started for line in w.log.splitlines() if job_id in line)
        return Counter(line.partition('"message": "')[2].split(" ")[0] for line in lines)

    def assert_passed_once(self, job_id):
        job = self.api.finished(job_id)
        assert (job["verdict"], job["cases_done"]) == ("pass", job["cases_total"]), job["summary"]
        assert [case["index"] for case in job["report"]["cases"]] == [*range(job["cases_total"])]
        assert all(case["tensors"] for case in job["report"]["cases"])
        assert self.events(job_id)["Ended"] <= 1
        return job
