import itertools

import torch

import parity
from tests.engine.blocks import variant
from tests.engine.search.planted import found_by, randn, with_backward

FIXED = {"contract": {"shapes": "fixed"}}


def wearing_out(after):
    calls = itertools.count()
    return lambda x: x.tanh() * (1.05 if next(calls) >= after else 1)


def test_a_scale_that_a_long_call_leaves_behind():
    def kernel(fault):
        longest = [0]

        def run(x):
            longest[0] = max(x.shape[1], longest[0] * fault)
            return x / max(1, longest[0] / 48)

        return run

    case = parity.compare(kernel(False), kernel(True), randn(2, 12, 8)).cases[0]
    assert "it depends on earlier calls" in f"{case.summary} {case.diagnosis.cause}"
    assert "not causal" not in case.summary


def test_a_later_call_that_overwrites_a_returned_result():
    def kernel(fault):
        kept = {}

        def run(x):
            out = kept.setdefault((x.shape, x.dtype), torch.zeros_like(x)).copy_(x.tanh())
            return out if fault else out.clone()

        return run

    case = found_by("history", torch.tanh, kernel, randn(4, 8), checks=["forward"])
    assert "a later call overwrites" in case.summary


def test_a_result_that_changes_after_many_calls_needs_the_thorough_effort():
    def verdict(after, effort):
        sides = torch.tanh, wearing_out(after), randn(4, 8)
        return parity.compare(*sides, effort=effort, diagnose=False, **FIXED).verdict

    assert verdict(50, "normal") == "fail"
    assert verdict(1000, "normal") == "pass"
    assert verdict(1000, "thorough") == "fail"


def test_a_plan_that_is_cached_by_the_identity_of_its_offsets():
    def by_group(x, bounds):
        return torch.cat([x[a:b].cumsum(0) for a, b in itertools.pairwise(bounds)])

    def kernel(fault):
        plans = {}

        def run(x, offsets):
            if id(offsets) not in plans or not fault:
                plans[id(offsets)] = offsets, offsets.tolist()
            return by_group(x, plans[id(offsets)][1])

        return run

    args = randn(20, 4), torch.tensor([0, 5, 12, 20])
    case = found_by("history", lambda x, offsets: by_group(x, offsets.tolist()), kernel, args)
    assert case.diagnosis.cause_kind == "state"


def test_a_gradient_that_is_returned_in_a_static_buffer():
    reference = torch.nn.Linear(8, 8, bias=False)

    def kernel(fault):
        buffers = {}

        def backward(upstream, x, weight):
            buffer = buffers.setdefault(weight.dtype, torch.zeros_like(weight))
            buffer.data.copy_(upstream.T @ x)
            return upstream @ weight, buffer.detach() if fault else buffer.clone()

        linear = with_backward(lambda x, weight: x @ weight.T, backward)
        return variant(reference, forward=lambda self, x: linear(x, self.weight))

    case = found_by("history", reference, kernel, randn(4, 8), probes=["history"])
    assert "when gradients are accumulated" in case.summary


def test_a_backward_that_spends_what_it_saved_needs_the_thorough_effort():
    class Square(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.slope = 2 * x
            return x * x

        @staticmethod
        def backward(ctx, upstream):
            return ctx.slope.mul_(upstream).clone()

    def report(effort):
        return parity.compare(torch.square, Square.apply, randn(4, 8), effort=effort, **FIXED)

    assert report("normal").verdict == "pass"
    assert "in a second backward pass through one graph" in report("thorough").summary


def test_a_copy_of_a_trained_weight_that_is_kept_from_the_first_call():
    reference = torch.nn.Linear(8, 8, bias=False)

    def kernel(fault):
        def forward(self, x):
            if not (fault and hasattr(self, "packed")):
                self.packed = self.weight.detach().clone()
            return x @ (self.packed + self.weight - self.weight.detach()).T

        return variant(reference, forward=forward)

    case = found_by("history", reference, kernel, randn(4, 8))
    assert "it keeps something from its first call" in case.summary
