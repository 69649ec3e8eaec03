"""Specs that do not fit the model's own sizes are refused when they are sent."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from tests.service.harness import Server


def length(count):
    return {"inputs": {"batch": 1, "seq_len": count}}


def overriding(**config):
    return {"candidate": {"name": "sdpa", "config": config}}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("sizes")
    (saved := folder / "allowed" / "saved").mkdir(parents=True)
    stored = {"model_type": "gpt2", "n_positions": 40, "n_embd": 32}
    (saved / "config.json").write_text(json.dumps(stored))
    with Server(folder, "--no-worker", "--allow", str(saved.parent)) as running:
        yield running


SAVED = {"model": "hf", "pretrained": "saved"}


@pytest.mark.parametrize(
    ("spec", "fitting", "wrong", "field"),
    [
        (SAVED, length(40), length(41), "inputs.seq_len"),
        (SAVED, overriding(n_embd=32), overriding(n_embd=64), "candidate.config"),
        (SAVED | {"model": "gpt2-lm"}, length(40), length(41), "inputs.seq_len"),
    ],
)
def test_one_past_the_models_size_is_refused(server, spec, fitting, wrong, field):
    assert (taken := server.http.post("/v1/jobs", json=spec | fitting)).status_code == 202, (
        taken.text
    )
    refused = server.http.post("/v1/jobs", json=spec | wrong)
    assert refused.status_code == 422 and field in refused.text


class Hub(BaseHTTPRequestHandler):
    def do_GET(self):
        if "slow" in self.path:
            self.server.released.wait()
        self.send_response(200 if self.path == "/team/model/resolve/main/config.json" else 404)
        self.end_headers()
        self.wfile.write(b'{"model_type": "gpt2", "n_positions": 40}')


def test_the_hub_is_asked_and_a_job_is_taken_without_its_answer(tmp_path):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as hub:
        hub.released = threading.Event()
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        settings = {"HF_ENDPOINT": f"http://127.0.0.1:{hub.server_port}", "HF_HOME": tmp_path}
        with Server(tmp_path, "--no-worker", **settings) as server:
            found = [
                server.http.post("/v1/jobs", json={"model": "hf", "pretrained": name} | length(41))
                for name in ("team/model", "team/absent", "team/slow")
            ]
        hub.released.set()
        hub.shutdown()
    assert [each.status_code for each in found] == [422, 202, 202]
