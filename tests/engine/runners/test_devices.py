"""What other devices and other versions of torch need, as far as a CPU can show it."""

import pytest
import torch

import parity
from parity.core.errors import Refusal
from parity.runners.devices import available_devices
from parity.runners.onnx import session
from tests.engine.blocks import NoFloat64


def test_a_gpu_that_is_visible_and_unusable_leaves_the_cpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert "cuda:0" not in available_devices()
    assert parity.run({"model": "sdpa", "probes": "none"}).verdict == "pass"


def test_a_float32_logic_run_has_no_tf32_and_the_real_run_keeps_it():
    seen = {}

    def kernel(x):
        seen[x.dtype] = torch.backends.cudnn.conv.fp32_precision
        return x * x.sigmoid()

    x = torch.randn(4, 8).half()
    parity.compare(torch.nn.SiLU(), NoFloat64(kernel), x, probes="none")
    assert seen == {torch.float16: "tf32", torch.float32: "ieee"}
    assert torch.backends.cudnn.conv.fp32_precision == "tf32"


def test_without_the_older_profiler_the_verdict_stands_and_claims_less(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_enable_profiler_legacy")
    x = torch.randn(4, 8)
    sound = parity.compare(torch.tanh, lambda x: x.tanh(), x).cases[0]
    assert (sound.verdict, sound.coverage.logic) == ("pass", False)
    assert "lacks the profiler" in " ".join(sound.notes)
    assert parity.compare(torch.tanh, torch.sigmoid, x).verdict == "fail"


def test_onnx_runtime_is_refused_where_it_would_not_run_on_the_device(monkeypatch, tmp_path):
    class FallsBack:
        def __init__(self, *args, **kwargs):
            self.get_providers = lambda: ["CPUExecutionProvider"]

    monkeypatch.setattr(session.onnxruntime, "InferenceSession", FallsBack)
    providers = ["CUDAExecutionProvider"]
    monkeypatch.setattr(session.onnxruntime, "get_available_providers", lambda: providers)
    for device, words in (("cuda", "could not start"), ("mps", "does not run on mps")):
        with pytest.raises(Refusal, match=words):
            session.Session(tmp_path / "model.onnx", torch.device(device), None)
