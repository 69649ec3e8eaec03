"""What only an accelerator can show. Without one, the CPU stands in where it can."""

import subprocess
import sys

import pytest
import torch

import parity
from parity.sides.devices import available_devices
from parity.sides.runner import Placement

pytestmark = pytest.mark.cuda
DEVICE = available_devices()[0].partition(":")[0]
needs_gpu = pytest.mark.skipif(DEVICE != "cuda", reason="needs a CUDA device")


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_two_sides_may_be_on_different_devices(dtype):
    spec = {"model": "sdpa", "dtype": dtype, "reference": {"device": "cpu"}, "device": DEVICE}
    (case,) = parity.run(spec | {"effort": "quick"}).cases
    assert (case.verdict, case.reference.device) == ("pass", "cpu"), case.summary
    assert case.candidate.device.startswith(DEVICE)


def test_memory_and_speed_are_measured():
    spec = {"model": "sdpa", "device": DEVICE, "checks": ["memory", "speed"]}
    (case,) = parity.run(spec).cases
    assert (case.verdict, bool(case.memory), bool(case.speed)) == ("pass", True, True)


@pytest.mark.parametrize(("eps", "verdict"), [(1e-5, "pass"), (1e-2, "fail")])
@pytest.mark.parametrize("on_host", [True, False])
def test_a_large_model_with_its_weights_and_oracle_on_either_side(
    monkeypatch, on_host, eps, verdict
):
    placement = Placement(weights_on_host=on_host, oracle_on_host=on_host)
    monkeypatch.setattr("parity.comparison.sides.plan_memory", lambda *_: placement)
    monkeypatch.setattr("parity.sides.runner.STREAMED", 2**16)
    config = {"n_layer": 2, "n_embd": 256, "n_head": 4, "vocab_size": 512}
    spec = {"model": "gpt2-lm", "config": config, "device": DEVICE, "probes": "none"}
    candidate = {"name": "sdpa", "config": {"layer_norm_epsilon": eps}}
    report = parity.run(spec | {"candidate": candidate, "diagnose": False})
    assert report.verdict == verdict, report.summary


@needs_gpu
def test_work_left_on_another_stream_is_waited_for():
    stream = torch.cuda.Stream()

    def late(x):
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10**8)
            return x.tanh()

    x = torch.randn(64, 64, device="cuda")
    assert parity.compare(torch.tanh, late, x, checks="forward", probes="none").verdict == "pass"


@pytest.mark.skipif(DEVICE == "cpu", reason="needs an accelerator")
def test_a_device_side_assert_is_an_error_and_no_refusal():
    script = (
        "import parity, torch\n"
        f"x = torch.randn(4, 8, device='{DEVICE}')\n"
        "def outside(x): return x[torch.arange(len(x), device=x.device) + 10**6]\n"
        "print(parity.compare(torch.clone, outside, x).verdict)\n"
    )
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.stdout.split()[-1:] == ["error"], done.stderr[-2000:]
