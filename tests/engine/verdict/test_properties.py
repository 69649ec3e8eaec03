"""Nothing incidental turns a failure into a pass."""

import copy

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

import parity
from parity.judge.verdict import decide
from parity.report.schema import Finding, Gap
from tests.engine.search.planted import randn

QUICK = settings(max_examples=15, deadline=None, derandomize=True, database=None)
NAMES = [
    "gate",
    "mask",
    "masked_states",
    "cos",
    "sin",
    "freqs",
    "alibi",
    "labels",
    "lengths",
    "ids",
]
#: From a right result, its two inputs and a size, to a wrong one.
FAULTS = {
    "a factor": lambda y, x, z, size: y * (1 + size),
    "one row": lambda y, x, z, size: torch.cat([y[:-1], y[-1:] * (1 + 8 * size)]),
    "one channel": lambda y, x, z, size: torch.cat([y[:, :-1], y[:, -1:] * (1 + 8 * size)], 1),
    "a gradient": lambda y, x, z, size: y + size * (z - z.detach()),
}
faults = st.sampled_from(sorted(FAULTS))
dtypes = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


def verdict(
    fault, size, dtype, *, argument="gate", kind="Block", module="inner", unused=0, fallback=False
):
    """Of a kernel for one dtype, inside a block."""

    def kernel(self, x, z):
        if x.dtype != dtype and not fallback:
            raise TypeError(f"it is built for {dtype}")
        y = nn.Linear.forward(self, x) * z
        return FAULTS[fault](y, x, z, size) if x.dtype == dtype else y

    space = {"__name__": "blocks"}
    exec(f"def forward(self, x, {argument}): return self.{module}(x, {argument}) + x", space)
    gated = type("Gated", (nn.Linear,), {"forward": lambda s, x, z: nn.Linear.forward(s, x) * z})
    torch.manual_seed(0)
    reference = type(kind, (nn.Module,), {"forward": space["forward"]})()
    reference.add_module(module, gated(32, 32))
    candidate = copy.deepcopy(reference.eval().to(dtype))
    candidate.get_submodule(module).__class__ = type("Kernel", (nn.Linear,), {"forward": kernel})
    if unused:
        candidate.unused = nn.Parameter(torch.ones(unused, dtype=dtype))
    args = randn(16, 32).to(dtype), randn(16, 32, seed=1).to(dtype)
    return parity.compare(reference, candidate, args, diagnose=False, probes="none").verdict


@QUICK
@given(faults, dtypes, st.integers(-22, -2), st.integers(1, 8))
def test_where_a_fault_fails_a_larger_one_of_its_kind_does(fault, dtype, power, more):
    if verdict(fault, 2.0**power, dtype) == "fail":
        assert verdict(fault, 2.0 ** (power + more), dtype) == "fail"


@pytest.mark.parametrize("fault", FAULTS)
@QUICK
@given(
    dtypes,
    st.fixed_dictionaries(
        {},
        optional={
            "argument": st.sampled_from(NAMES),
            "kind": st.sampled_from(["KVCache", "MaskedNorm", "Dropout", "Config"]),
            "module": st.sampled_from(["cache", "mask", "dropout", "rotary_emb"]),
            "unused": st.sampled_from([1, 32, 1024]),
            "fallback": st.booleans(),
        },
    ),
)
def test_names_unused_parameters_and_fallbacks_turn_no_failure_into_a_pass(fault, dtype, changes):
    size = 16 * torch.finfo(dtype).eps * (8 if dtype == torch.float32 else 1 / 4)
    assert verdict(fault, size, dtype, **changes) == "fail"
    assert verdict(fault, 0, dtype, **changes) == "pass"


class Measured:
    rows = ()

    def __init__(self, findings=(), gaps=()):
        self.findings, self.gaps = findings, gaps


@given(st.none() | st.floats(min_value=0) | st.just(float("nan")), st.none() | st.just("a proof"))
def test_a_gap_that_saw_an_error_is_no_pass_unless_it_was_cleared(seen, cleared_by):
    passed, failed = (
        Measured([Finding(check="", verdict=v, message="")]) for v in ("pass", "fail")
    )
    gap = Measured(gaps=[Gap(what="output", why="", seen=seen, cleared_by=cleared_by)])
    harmless = seen is None or seen <= 1 or cleared_by
    assert decide([passed, gap]) == ("pass" if harmless else "inconclusive")
    assert decide([failed, gap], error=True) == "fail"
    assert decide([gap]) == "inconclusive"
