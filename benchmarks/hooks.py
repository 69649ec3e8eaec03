"""How long a webhook waits for its answer while every worker slot is busy.

    python benchmarks/hooks.py [--deliveries 200] [--slots 2]

It starts `parity serve` and a stand-in for the forge's API, both on loopback. Each delivery is a
signed push of a new commit on a new connection, so its time includes the commit to disk of the
delivery, its job and its pending status. Exits with 1 if the 99th percentile is over 100 ms.
"""

import argparse
import hmac
import json
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx

PARITY = [sys.executable, "-m", "parity_service"]
SECRET, REPOSITORY, GOAL_MS = "benchmark", "acme/kernels", 100
# Many short cases, so that the workers keep writing to the database as well as computing.
SWEEP = {
    "model": "bert-attention",
    "config": {"hidden_size": 128, "num_attention_heads": 4},
    "inputs": {"seq_len": 32},
    "matrix": {"seed": list(range(8))},
}


class Forge(BaseHTTPRequestHandler):
    def do_POST(self) -> None:
        self.rfile.read(int(self.headers["Content-Length"]))
        self.send_response(201)
        self.end_headers()

    def log_message(self, format: str, *args: object) -> None:
        pass


def wait_for(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 300
    while time.monotonic() < deadline:
        with suppress(httpx.TransportError):
            if condition():
                return
        time.sleep(0.1)
    sys.exit("The service did not get to work within five minutes.")


@contextmanager
def service(slots: int) -> Iterator[httpx.Client]:
    forge = ThreadingHTTPServer(("127.0.0.1", 0), Forge)
    threading.Thread(target=forge.serve_forever, daemon=True).start()
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        variables = {k: v for k, v in os.environ.items() if not k.startswith("PARITY_")} | {
            "PARITY_DATA_DIR": folder,
            "PARITY_WEBHOOK_SECRET": SECRET,
            "PARITY_SLOTS": str(slots),
            "PARITY_DRAIN_TIMEOUT": "0",
            "PARITY_LOG_LEVEL": "warning",
        }
        clone_url = f"http://127.0.0.1:{forge.server_port}/{REPOSITORY}.git"
        add = [*PARITY, "repo", "add", "github", REPOSITORY, "--clone-url", clone_url]
        subprocess.run(add, input=b"token", env=variables, check=True, stdout=subprocess.DEVNULL)
        with subprocess.Popen([*PARITY, "serve", "--port", str(port)], env=variables) as server:
            try:
                yield httpx.Client(
                    base_url=f"http://127.0.0.1:{port}",
                    headers={"Connection": "close"},
                    timeout=60,
                    trust_env=False,
                )
            finally:
                server.terminate()


def deliver(http: httpx.Client) -> float:
    """Milliseconds. The body has 20 commits and about 25 kB, like a large real push."""
    commit = os.urandom(20).hex()
    payload = {
        "ref": "refs/heads/main",
        "after": commit,
        "commits": [{"id": commit, "message": "words " * 200}] * 20,
        "repository": {"full_name": REPOSITORY, "default_branch": "main"},
    }
    body = json.dumps(payload).encode()
    signature = hmac.new(SECRET.encode(), body, "sha256").hexdigest()
    headers = {"X-GitHub-Event": "push", "X-Hub-Signature-256": f"sha256={signature}"}
    started = time.perf_counter()
    response = http.post("/v1/hooks/github", content=body, headers=headers)
    elapsed = time.perf_counter() - started
    if response.status_code != 202:
        sys.exit(f"The hook answered {response.status_code}: {response.text}")
    return elapsed * 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--deliveries", type=int, default=200)
    parser.add_argument("--slots", type=int, default=os.cpu_count())
    options = parser.parse_args()
    with service(options.slots) as http:

        def count(state: str) -> int:
            query = {"state": state, "model": SWEEP["model"]}
            return len(http.get("/v1/jobs", params=query).json()["jobs"])

        wait_for(lambda: http.get("/readyz").is_success)
        for _ in range(options.slots * (2 + options.deliveries // 5)):
            http.post("/v1/jobs", json=SWEEP).raise_for_status()
        wait_for(lambda: count("running") == options.slots)
        times = []
        for _ in range(options.deliveries):
            times.append(deliver(http))
            time.sleep(0.1)
        if not count("queued"):
            sys.exit("The workers ran out of work, so the times would flatter.")
    cuts = statistics.quantiles(times, n=100, method="inclusive")
    print(
        f"{len(times)} deliveries, {options.slots} busy slots on {os.cpu_count()} cores: median "
        f"{cuts[49]:.1f} ms, p95 {cuts[94]:.1f} ms, p99 {cuts[98]:.1f} ms, max {max(times):.1f} ms"
    )
    sys.exit(cuts[98] > GOAL_MS)


if __name__ == "__main__":
    main()
