"""Real `parity` processes for tests: servers, workers and one-off commands."""

import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import httpx

PARITY = [sys.executable, "-m", "parity_service"]
TINY = {
    "model": "bert-attention",
    "config": {"hidden_size": 16, "num_attention_heads": 2},
    "inputs": {"batch": 2, "seq_len": 4},
    "probes": "none",
}
FAILING = {**TINY, "candidate": {"name": "fused", "config": {"layer_norm_eps": 0.1}}}
SECRET_KEY = "k" * 32
#: Candidates that misbehave; a server must be allowed this folder to run them.
CANDIDATES = Path(__file__).with_name("candidates")


def misbehaving(function, **spec):
    """A tiny spec whose candidate is a function of candidates/misbehaving.py."""
    return {**TINY, "candidate": {"python": f"{CANDIDATES}/misbehaving.py:{function}"}, **spec}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def eventually(probe, seconds=120):
    """The first true value that `probe` returns."""
    deadline = time.monotonic() + seconds
    while not (found := probe()):
        assert time.monotonic() < deadline, f"still {found!r} after {seconds} s"
        time.sleep(0.05)
    return found


def environment(settings):
    """Ours without any setting or CI variable, plus `settings`: `slots=2` is PARITY_SLOTS, and a
    name in capitals stands as it is."""
    ours = ("PARITY_", "GITHUB_", "GITLAB_", "GITEA_", "CI_")
    kept = {name: value for name, value in os.environ.items() if not name.startswith(ours)}
    named = {n if n.isupper() else f"PARITY_{n.upper()}": str(v) for n, v in settings.items()}
    return {**kept, "OMP_NUM_THREADS": "1", **named}


def parity(*arguments, cwd=None, input=None, **settings):
    """Run one command to its end."""
    return subprocess.run(
        [*PARITY, *map(str, arguments)],
        env=environment(settings),
        cwd=cwd,
        input=input,
        capture_output=True,
        text=True,
        errors="replace",
        timeout=300,
    )


class Process:
    """A long-running command, with its output in a file. `with` starts and stops it."""

    def __init__(self, folder, *arguments, **settings):
        self.folder = Path(folder)
        self.arguments = [str(argument) for argument in arguments]
        self.settings = {"data_dir": self.folder / "data", "drain_timeout": 0, **settings}
        # A job in a sandbox imports torch anew, which takes seconds.
        self.settings.setdefault("sandbox", "auto" if "--run-uploads" in arguments else "off")
        self._log = self.folder / f"{self.arguments[0]}-{os.urandom(3).hex()}.log"
        self.process = None

    def launch(self):
        with self._log.open("ab") as log:
            self.process = subprocess.Popen(
                [*PARITY, *self.arguments],
                env=environment(self.settings),
                cwd=self.folder,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        return self

    def start(self):
        self.launch()
        try:
            return self.wait_until_ready()
        except BaseException:
            self.kill()
            raise

    def wait_until_ready(self):
        def ready():
            assert self.process.poll() is None, self.log
            return self.is_ready()

        eventually(ready, 300)
        return self

    def is_ready(self):
        return " is ready" in self.log

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def kill(self):
        self.process.kill()
        self.process.wait()

    def stop(self):
        if self.process and self.process.poll() is None:
            self.process.send_signal(signal.SIGCONT)
            self.process.terminate()
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(30)
            self.kill()

    def __enter__(self):
        return self.start()

    def __exit__(self, *_):
        self.stop()


class Server(Process):
    """`parity serve` on a free port. `http` is a client for it."""

    def __init__(self, folder, *arguments, **settings):
        self.port = port = free_port()
        super().__init__(folder, "serve", "--port", port, *arguments, **settings)
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=300, trust_env=False)

    def is_ready(self):
        with suppress(httpx.TransportError):
            return self.http.get("/readyz").is_success

    def command(self, *arguments):
        """Run a command, such as `token create`, with this server's settings."""
        return parity(*arguments, cwd=self.folder, port=self.port, **self.settings)

    def submit(self, spec, **query):
        """The id of the new job."""
        response = self.http.post("/v1/jobs", json=spec, params=query)
        assert response.status_code == 202, response.text
        return response.json()["id"]

    def job(self, job_id, wait=0):
        response = self.http.get(f"/v1/jobs/{job_id}", params={"wait": wait})
        assert response.status_code == 200, response.text
        return response.json()

    def finished(self, job_id):
        job = self.job(job_id, wait=240)
        assert job["state"] in ("done", "cancelled"), (job, self.log)
        return job

    def run(self, spec, **query):
        """The finished job."""
        return self.finished(self.submit(spec, **query))
