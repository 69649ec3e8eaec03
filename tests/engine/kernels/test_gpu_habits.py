"""What GPU code does and CPU code rarely does, played on a CPU."""

import ctypes
import weakref

import numpy
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import parity
from tests.engine.search.planted import randn, with_backward

X, WEIGHT, ORDERS = randn(8, 32), randn(32, 32, seed=1) / 6, numpy.random.default_rng(0)


def memory(tensor, kind):
    size = tensor.numel() * numpy.dtype(kind).itemsize
    return numpy.frombuffer((ctypes.c_char * size).from_address(tensor.data_ptr()), kind)


@pytest.mark.parametrize(("reference", "verdict"), [(F.silu, "pass"), (F.gelu, "fail")])
def test_an_extension_that_reads_any_pointer_as_half(compare, reference, verdict):
    def kernel(x):
        x = x.contiguous()
        out, values = torch.zeros_like(x), memory(x, "float16").astype("float32")
        with numpy.errstate(all="ignore"):
            memory(out, "float16")[:] = values / (1 + numpy.exp(-values))
        return out

    assert compare(reference, kernel, X.half()).verdict == verdict


class CapturedGraph:
    def __init__(self, source, target):
        self.source, self.target = memory(source, "float32"), memory(target, "float32")

    def __reduce_ex__(self, protocol):
        raise TypeError("cannot pickle a graph")

    def replay(self):
        self.target[:] = numpy.tanh(self.source)


class Graphed(nn.Module):
    def __init__(self):
        super().__init__()
        self.source, self.target = torch.zeros(8, 32), torch.zeros(8, 32)
        self.graph = CapturedGraph(self.source, self.target)

    def forward(self, x):
        self.source.copy_(x.detach())
        self.graph.replay()
        return self.target


def graphed_function():
    source, target = torch.zeros(8, 32), torch.zeros(8, 32)
    graph = CapturedGraph(source, target)

    def replayed(x):
        source.copy_(x.detach())
        graph.replay()
        return target

    return replayed


@pytest.mark.parametrize("make", [Graphed, graphed_function])
def test_a_captured_graph_is_called_in_place(compare, make):
    parity.assert_parity(torch.tanh, make(), X)
    assert compare(torch.erf, make(), X).verdict == "fail"


def test_a_gradient_whose_memory_is_used_again(compare):
    kept = torch.zeros(8, 32)

    def make(factor):
        return with_backward(
            torch.sin, lambda up, x: kept.copy_(up * x.cos() * factor).view(x.shape)
        )

    options = {"probes": ["fresh-inputs", "large-inputs"], "contract": {"dtypes": "float32"}}
    parity.assert_parity(torch.sin, make(1), X, **options)
    assert compare(torch.sin, make(1.01), X, **options).verdict == "fail"


def atomic_matmul(x):
    order = torch.from_numpy(ORDERS.permutation(x.shape[-1]))
    return x[..., order] @ WEIGHT.to(x.dtype)[order]


def test_no_probe_drops_out_when_two_calls_differ():
    case = parity.assert_parity(atomic_matmul, lambda x: atomic_matmul(x + 0), X).cases[0]
    passed = {probe.name for probe in case.probes if probe.status == "pass"}
    assert {"repeat", "stale-result", "batch-independence"} <= passed


def test_a_stale_result_is_found_though_it_differs_in_its_last_bits(compare):
    kept = []

    def kernel(x):
        if not (kept and kept[0]() is x):
            kept[:] = weakref.ref(x), x.clone()
        return atomic_matmul(kept[1])

    assert "stale" in compare(atomic_matmul, kernel, X, checks="forward").summary


@pytest.mark.parametrize(("factor", "verdict"), [(1, "pass"), (1.001, "fail")])
def test_padding_is_found_in_a_reference_whose_calls_differ(compare, factor, verdict):
    def reference(x, attention_mask):
        h = atomic_matmul(x)
        return (h @ h.mT / 6).masked_fill(~attention_mask[:, None], -1e4).softmax(-1) @ h

    def zeroing(x, attention_mask):
        return reference(x, attention_mask) * attention_mask[..., None] * factor

    args = randn(3, 10, 32), torch.arange(10) < torch.tensor([[10], [7], [4]])
    assert compare(reference, zeroing, args, probes="none").verdict == verdict


def test_a_fault_of_the_device_names_its_trial_and_keeps_what_was_found(compare):
    def kernel(x):
        if x.abs().max() > 10:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        return x * x.sigmoid()

    case = compare(F.silu, kernel, X).cases[0]
    assert case.verdict == "error"
    assert "large-inputs (inputs times 8)" in case.error.message
    assert case.tensors
    assert "lengths" in {probe.name for probe in case.probes if probe.status == "pass"}


def test_an_autotuned_kernel_is_tuned_once_and_is_not_other_code():
    autotuner = pytest.importorskip("triton.runtime.autotuner")
    timed = []

    def kernel(x, out, size, BLOCK):
        """Only its signature is read."""

    class Launcher:
        fn = staticmethod(kernel)

        def run(self, x, out, size, BLOCK, **_):
            out.copy_(x * x.sigmoid())

    def bench(call, quantiles):
        timed.append(torch.empty(2**20).zero_())
        call()
        return [1.0] * 3

    configs = [autotuner.Config({"BLOCK": 2**n}) for n in range(4)]
    tuner = autotuner.Autotuner(
        Launcher(), ["x", "out", "size", "BLOCK"], configs, ["size"], None, None, do_bench=bench
    )

    def launch(x):
        tuner.run(x.detach(), out := torch.empty_like(x), x.numel())
        return out

    assert parity.assert_parity(F.silu, launch, X).cases[0].coverage.logic
    assert (len(timed), len(tuner.cache)) == (4, 1)
