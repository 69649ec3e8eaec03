"""One pass through every part, which `make oldest` repeats on the lowest declared versions."""

from tests.service.forges.mocks import Receiver
from tests.service.forges.stores import CALLBACK_SECRET
from tests.service.harness import FAILING, Server, eventually, parity

MODELS = ["bert-attention", "gpt2-lm", "fairseq-mha", "sdpa"]
LLAMA = {"model": "hf", "config": {"model_type": "llama"}, "size": "tiny"}


def test_jobs_run_are_shown_and_call_back(tmp_path):
    settings = {"callback_hosts": "127.0.0.1", "callback_secret": CALLBACK_SECRET}
    with Receiver() as receiver, Server(tmp_path, **settings) as server:
        specs = [{"model": name} for name in MODELS] + [LLAMA]
        sound = server.run([spec | {"effort": "quick"} for spec in specs])
        assert sound["verdict"] == "pass", sound["summary"]
        faulty = server.run(FAILING, callback=receiver.url)
        assert "epsilon" in faulty["summary"]
        eventually(lambda: receiver.requests)
        for path in ("/", f"/jobs/{faulty['id']}", "/new", "/metrics", "/openapi.json"):
            assert server.http.get(path, follow_redirects=True).status_code == 200, path
        assert server.command("token", "create", "a").returncode == 0
    assert "--json" in parity("run", "--help").stdout
