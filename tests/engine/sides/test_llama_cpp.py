"""A real llama-server on SmolLM2-135M."""

import socket
import subprocess
from contextlib import contextmanager

import httpx
import pytest
from tenacity import retry, stop_after_delay, wait_fixed

import parity
from examples.server.write_gguf import write
from tests.programs import require

pytestmark = pytest.mark.long


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    require("llama-server")
    folder = tmp_path_factory.mktemp("gguf")
    for kind in ("F16", "Q8_0"):
        write(folder / kind, kind)
    yield folder
    for file in folder.iterdir():
        file.unlink()


@contextmanager
def llama_server(file, metadata):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["llama-server", "-m", file, "--port", str(port), "-t", "1", "-c", "2048", "-np", "4"]
    command += ["--log-disable", *(["--override-kv", metadata] if metadata else [])]
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as server:
        try:
            url = f"http://127.0.0.1:{port}/v1"
            patient = retry(stop=stop_after_delay(120), wait=wait_fixed(0.2))
            patient(lambda: httpx.get(f"{url}/health").raise_for_status())()
            yield url
        finally:
            server.kill()


def case_of(file, metadata=None, **more):
    with llama_server(file, metadata) as url:
        spec = {
            "model": "hf",
            "pretrained": "HuggingFaceTB/SmolLM2-135M",
            "dtype": "float16",
            "inputs": {"text": "The capital of France is"},
            "candidate": {"name": "server", "url": url},
            "effort": "quick",
        }
        return parity.run(spec | more).cases[0]


def test_16_bits_pass(files):
    case = case_of(files / "F16")
    assert case.verdict == "pass", case.summary
    assert [probe.status for probe in case.probes] == ["pass"] * 5


def test_8_bits_pass_under_a_budget(files):
    case = case_of(files / "Q8_0", tolerance={"max_kl": 0.01, "min_top1": 0.85})
    assert case.verdict == "pass", case.summary
    assert case.diagnosis.tokens.mean_kl > 1e-4  # In 16 bits it is far less.


@pytest.mark.parametrize(
    ("metadata", "cause"),
    [
        ("llama.rope.freq_base=float:10000", "its rotary base is 10,000, not 100,000"),
        ("llama.attention.layer_norm_rms_epsilon=float:0.001", "epsilon is 0.001, not 1e-05"),
    ],
)
def test_wrong_metadata_fails_with_its_cause(files, metadata, cause):
    case = case_of(files / "F16", metadata)
    assert case.verdict == "fail"
    assert cause in case.diagnosis.cause, case.summary
