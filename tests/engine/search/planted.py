"""Judges a fault that an ordinary input does not show, and its repair."""

import torch

import parity
from tests.engine.blocks import twin


def randn(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def found_by(probe, reference, candidate, args, **options):
    """The failing case of `candidate(True)`, which only the search finds. `candidate(False)` is
    its repair."""
    repair = candidate(False)
    repair = repair if isinstance(repair, torch.nn.Module) else twin(repair)
    repaired = parity.compare(reference, repair, args, **options)
    assert repaired.verdict == "pass", repaired.summary
    unsearched = {**options, "probes": "none", "diagnose": False}
    ordinary = parity.compare(reference, candidate(True), args, **unsearched)
    assert ordinary.verdict == "pass", ordinary.summary
    case = parity.compare(reference, candidate(True), args, **options).cases[0]
    failed = [each.name for each in case.probes if each.status == "fail"]
    assert failed[:1] == [probe], case.summary
    return case


def with_backward(forward, backward):
    """A kernel whose `backward(upstream, *inputs)` is written by hand."""

    class Kernel(torch.autograd.Function):
        @staticmethod
        def forward(ctx, *inputs):
            ctx.save_for_backward(*inputs)
            return forward(*inputs)

        @staticmethod
        def backward(ctx, upstream):
            return backward(upstream, *ctx.saved_tensors)

    return Kernel.apply
