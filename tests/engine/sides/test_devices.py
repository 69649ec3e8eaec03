"""What other devices and other versions of torch need, as far as a CPU can show it."""

from types import SimpleNamespace

import pytest
import torch
from torch._subclasses import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

import parity
from parity.core.errors import Refusal
from parity.models.sdpa import backends
from parity.sides import devices
from parity.sides.example import Example
from parity.sides.onnx import session
from parity.sides.torch import instance
from tests.engine.blocks import NoFloat64


def built_for(monkeypatch, kind, count, usable=True):
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device(kind))
    monkeypatch.setattr(torch.get_device_module(kind), "device_count", lambda: count)
    monkeypatch.setattr(torch.get_device_module(kind), "is_available", lambda: usable)


def test_a_device_that_this_machine_lacks_is_refused_with_those_it_has():
    with pytest.raises(parity.SpecError, match=r"has no device 'cudda'.*one of: .*cpu"):
        parity.run({"model": "sdpa", "device": "cudda"})


def test_a_gpu_that_is_visible_and_unusable_leaves_the_cpu(monkeypatch):
    built_for(monkeypatch, "cuda", 1, usable=False)
    assert "cuda:0" not in devices.available_devices()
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
    assert "lacks the profiler" in sound.coverage.not_checked["logic below rounding"]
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


@pytest.mark.parametrize("kind", ["cuda", "xpu"])
def test_each_slot_takes_the_next_gpu_unless_the_spec_names_one(monkeypatch, kind):
    built_for(monkeypatch, kind, 2)
    for slot, index in enumerate([0, 1, 0]):
        monkeypatch.setattr(devices, "slot", slot)
        expected = torch.device(kind, index)
        assert devices.resolve_device("auto") == devices.resolve_device(kind) == expected
        assert devices.resolve_device(f"{kind}:1").index == 1


def test_work_left_on_another_stream_is_waited_for(monkeypatch):
    pending = []

    def launches(x):
        result = torch.empty_like(x)
        pending.append(lambda: result.copy_(x.tanh()))
        return result

    def finish(device):
        while pending:
            pending.pop()()

    monkeypatch.setattr(instance, "synchronize", finish)
    x = torch.randn(4, 8)
    assert (
        parity.compare(torch.tanh, launches, x, checks="forward", probes="none").verdict == "pass"
    )


def test_inputs_leave_a_device_without_float64_before_they_are_widened():
    class NoFloat64Here(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            result = func(*args, **kwargs)
            if isinstance(result, torch.Tensor):
                assert (result.device.type, result.dtype) != ("mps", torch.float64)
            return result

    with FakeTensorMode(), NoFloat64Here():
        moved = Example(args=(torch.empty(2, device="mps"),)).to(torch.device("cpu"), torch.float64)
    assert (moved.args[0].device.type, moved.args[0].dtype) == ("cpu", torch.float64)


def test_flash_attention_in_float32_on_cuda_is_refused_with_its_reason():
    context = SimpleNamespace(device=torch.device("cuda"), dtype=torch.float32)
    with pytest.raises(Refusal, match="takes only float16 and bfloat16"):
        backends.flash(torch.nn.Identity(), context)
