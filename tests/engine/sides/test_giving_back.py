import gc
import sys
import weakref

import pytest
import torch

from parity.sides.memory import give_back, give_back_if_grown


def left_in_a_cycle(size):
    cycle = [torch.ones(size, dtype=torch.uint8)]
    cycle.append(cycle)
    return weakref.ref(cycle[0])


@pytest.mark.skipif(sys.platform != "linux", reason="elsewhere, every step is collected")
def test_cycles_are_collected_only_once_they_hold_much():
    give_back()
    give_back_if_grown()
    gc.disable()
    try:
        small = left_in_a_cycle(1000)
        give_back_if_grown()
        assert small() is not None
        large = left_in_a_cycle(300_000_000)
        give_back_if_grown()
        assert small() is None
        assert large() is None
    finally:
        gc.enable()
