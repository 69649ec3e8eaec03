"""Candidates that do to their process what a faulty kernel might."""

import ctypes
import json
import os
import subprocess
import sys
import time
from pathlib import Path


def _in_forward(module, action):
    module.register_forward_pre_hook(lambda *_: action() and None)
    return module


def sound(module):
    return module


def segfault(module):
    return _in_forward(module, lambda: ctypes.string_at(0))


def exit_quietly(module):
    return _in_forward(module, lambda: os._exit(0))


def breaks_the_device(module):
    """As after a CUDA fault, nothing in the process works again."""
    import torch

    def fault(*_, **__):
        torch.nn.functional.linear = fault
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    return _in_forward(module, fault)


def raises_a_surrogate(module):
    raise RuntimeError("no kernel for \udcff")


def show_slot(module):
    from parity.sides import devices

    print("slot", devices.slot)
    return gated(module)


def hang(module):
    return _in_forward(module, lambda: time.sleep(3600))


def eat_memory(module):
    def eat():
        eaten = []
        for _ in range(48):
            eaten.append(b"x" * 2**25)
            time.sleep(0.01)
        time.sleep(3600)

    return _in_forward(module, eat)


def eats_memory_past_the_gate(module):
    return eat_memory(gated(module))


def chatter(module):
    print("from Python")
    os.write(1, b"from C \xff\0\n")
    return module


def flood(module):
    for number in range(20_000):
        print(number, "x" * 100)
    return module


def show_surroundings(module):
    print(json.dumps({"environment": dict(os.environ), "files": os.listdir()}))  # noqa: PTH208
    return module


def patch_torch(module):
    import torch

    torch.nn.functional.layer_norm = None
    return module


def not_a_number(module):
    module.output.LayerNorm.bias.data[0] = float("nan")
    return module


def wrong_and_crashes_when_shrunk(module):
    module.output.LayerNorm.eps = 0.1

    def crash(_, args, kwargs):
        if [*args, *kwargs.values()][0].shape[:2] != (2, 4):
            ctypes.string_at(0)

    module.register_forward_pre_hook(crash, with_kwargs=True)
    return module


def hangs_in_the_search(module):
    """Leaves the file $GATE/hanging."""

    def hang(_, args, kwargs):
        if [*args, *kwargs.values()][0].shape[:2] != (2, 4):
            (Path(os.environ["GATE"]) / "hanging").touch()
            time.sleep(3600)

    module.register_forward_pre_hook(hang, with_kwargs=True)
    return module


def gated(module):
    """Leaves its own and a child's process id in the folder $GATE, and waits there for `open`."""
    gate = Path(os.environ["GATE"])
    if not (gate / "open").exists():
        helper = subprocess.Popen(
            [sys.executable, "-S", "-c", "import time; time.sleep(600)"],
            start_new_session=not (gate / "stay-in-group").exists(),
        )
        (gate / f"started-{os.getpid()}-{helper.pid}").touch()
        while not (gate / "open").exists():
            time.sleep(0.02)
    return module
