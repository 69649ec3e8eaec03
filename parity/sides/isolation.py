"""Keeps process-wide state from leaking to the caller, or from one side to the other."""

import gc
import os
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy
import torch

from parity.sides.devices import accelerator, accelerator_in_use
from parity.sides.torch.internals import CUDNN_TF32

#: A getter and a setter.
_Setting = tuple[Callable[[], Any], Callable[[Any], Any]]


def _attribute(owner: object, name: str) -> _Setting:
    return partial(getattr, owner, name), partial(setattr, owner, name)


_BACKENDS: Any = torch.backends
_PRODUCTS = {
    "matmul": (_BACKENDS.cuda.matmul, _BACKENDS.mkldnn.matmul),
    "convolution": (_BACKENDS.cudnn.conv, _BACKENDS.cudnn.rnn, _BACKENDS.mkldnn.conv),
}
# The older switches come first, since each also sets some of the newer ones.
_FULL_PRECISION: dict[_Setting, object] = {
    (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision): "highest",
    CUDNN_TF32: False,
    **{
        _attribute(owner, "fp32_precision"): "ieee"
        for owners in _PRODUCTS.values()
        for owner in owners
    },
    _attribute(_BACKENDS.cuda.matmul, "allow_fp16_reduced_precision_reduction"): False,
    _attribute(_BACKENDS.cuda.matmul, "allow_bf16_reduced_precision_reduction"): False,
    _attribute(_BACKENDS.cuda.matmul, "allow_fp16_accumulation"): False,
}
_SETTINGS: tuple[_Setting, ...] = (
    *_FULL_PRECISION,
    (torch.get_default_dtype, torch.set_default_dtype),
    (torch.get_num_threads, torch.set_num_threads),
    (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms),
    (_BACKENDS.mha.get_fastpath_enabled, _BACKENDS.mha.set_fastpath_enabled),
    (_BACKENDS.cuda.flash_sdp_enabled, _BACKENDS.cuda.enable_flash_sdp),
    (_BACKENDS.cuda.mem_efficient_sdp_enabled, _BACKENDS.cuda.enable_mem_efficient_sdp),
    (_BACKENDS.cuda.math_sdp_enabled, _BACKENDS.cuda.enable_math_sdp),
    _attribute(torch.nn.functional, "scaled_dot_product_attention"),
)

_TRITON_DEFAULT = "TRITON_F32_DEFAULT"

# The generators and the default dtype belong to the process, not to a thread.
_ONE_AT_A_TIME = threading.RLock()

#: Values of `_SETTINGS`, by position.
Switches = dict[int, Any]


def current_switches() -> Switches:
    values = {}
    for index, (get, _) in enumerate(_SETTINGS):
        try:
            values[index] = get()
        except RuntimeError:  # torch refuses its older getters once the newer setters were used.
            continue
    return values


@contextmanager
def switched(switches: Switches) -> Iterator[Switches]:
    """Run under `switches`, then put torch's settings back. Yields a mapping that afterwards holds
    all that differed, so a side that turns on TF32 while it is built keeps that to itself."""
    before = current_switches()
    changed: Switches = {}
    try:
        for index, value in switches.items():
            _SETTINGS[index][1](value)
        yield changed
    finally:
        changed.update({i: v for i, v in current_switches().items() if before.get(i, v) != v})
        for index in changed:
            _SETTINGS[index][1](before[index])


@contextmanager
def in_full_precision() -> Iterator[None]:
    """No TF32, which cuDNN uses by default, and no sums in 16 bits."""
    with switched(dict(enumerate(_FULL_PRECISION.values()))):
        yield


@contextmanager
def in_widened_run() -> Iterator[None]:
    """Full precision in Triton too, which reads this variable when it compiles for a new dtype."""
    with in_full_precision(), ExitStack() as stack:
        if _TRITON_DEFAULT not in os.environ:
            os.environ[_TRITON_DEFAULT] = "ieee"
            stack.callback(os.environ.pop, _TRITON_DEFAULT)
        yield


def narrow_products() -> set[str]:
    """The kinds of float32 product that may now use TF32 or bfloat16."""
    return {
        kind
        for kind, owners in _PRODUCTS.items()
        if any(owner.fp32_precision in ("tf32", "bf16") for owner in owners)
    }


@contextmanager
def isolated() -> Iterator[None]:
    """Start from plain autograd and autocast state, and leave the caller's state as it was."""
    with _ONE_AT_A_TIME, ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(numpy.random.set_state, numpy.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if kind := accelerator_in_use():
            module = torch.get_device_module(kind)
            for device in (torch.device(kind, index) for index in range(module.device_count())):
                stack.callback(module.set_rng_state, module.get_rng_state(device), device)
        # With transformers loaded, each full collection takes 0.3 s over objects that are not ours.
        if not gc.get_freeze_count():
            gc.freeze()
            stack.callback(gc.unfreeze)
        stack.enter_context(switched({}))
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.enable_grad())
        for kind in filter(None, ("cpu", accelerator())):
            if torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind):
                stack.enter_context(torch.autocast(kind, enabled=False))
        yield
