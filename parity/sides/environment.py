"""The software, hardware and switches that a result depends on."""

import platform
from contextlib import suppress
from functools import cache
from importlib.metadata import PackageNotFoundError, version

import torch

from parity.core.version import VERSION
from parity.report.schema import Environment
from parity.sides.devices import available_devices

_LIBRARIES = ("transformers", "numpy", "onnxruntime", "optimum-quanto", "triton", "flash-attn")


@cache
def library_versions() -> dict[str, str]:
    versions = {"parity": VERSION, "python": platform.python_version()}
    versions["torch"] = str(torch.__version__)
    for name in _LIBRARIES:
        with suppress(PackageNotFoundError):
            versions[name] = version(name)
    for toolkit in ("cuda", "hip", "xpu"):
        if built_with := getattr(torch.version, toolkit, None):
            versions[toolkit] = str(built_with)
    return versions


def _hardware(name: str) -> str:
    if name == "cpu":
        return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()}"
    device = torch.device(name)
    if ask := getattr(torch.get_device_module(device), "get_device_name", None):
        return str(ask(device.index))
    return "Apple GPU" if name == "mps" else device.type.upper()


def precision_switches() -> dict[str, str | bool]:
    matmul, cuda = torch.backends.cuda.matmul, torch.backends.cuda
    switches: dict[str, str | bool] = {
        # The older `allow_tf32` getters raise once these newer settings have been used.
        "tf32_matmul": matmul.fp32_precision == "tf32",
        "tf32_convolution": torch.backends.cudnn.conv.fp32_precision == "tf32",  # type: ignore[attr-defined]
        "cpu_float32_matmul": torch.backends.mkldnn.matmul.fp32_precision,  # type: ignore[attr-defined]
        "fp16_reduced_precision_reduction": matmul.allow_fp16_reduced_precision_reduction,
        "bf16_reduced_precision_reduction": matmul.allow_bf16_reduced_precision_reduction,
        "deterministic_algorithms": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": bool(torch.backends.cudnn.benchmark),
        "flash_sdp": cuda.flash_sdp_enabled(),
        "mem_efficient_sdp": cuda.mem_efficient_sdp_enabled(),
        "mha_fastpath": torch.backends.mha.get_fastpath_enabled(),
    }
    return switches


def describe_environment() -> Environment:
    devices = available_devices()
    return Environment(
        versions=library_versions(),
        platform=f"{platform.system()} {platform.machine()}",
        device=devices[0],
        devices={device: _hardware(device) for device in devices},
        threads=torch.get_num_threads(),
        switches=precision_switches(),
    )
