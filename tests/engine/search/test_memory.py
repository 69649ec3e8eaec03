import pytest
import torch

import parity
from tests.engine.blocks import variant
from tests.engine.search.planted import found_by, randn, with_backward


def raw(tensor, extra=0):
    """What a kernel sees through a pointer: memory in order, with `extra` elements past the end."""
    room = tensor.untyped_storage().nbytes() // tensor.itemsize - tensor.storage_offset()
    return tensor.detach().as_strided([min(tensor.numel() + extra, room)], [1])


def double(x):
    return x * 2


def doubling(forward=double, backward=lambda upstream, x: upstream * 2):
    return with_backward(forward, backward)


def test_an_upstream_gradient_that_is_taken_to_be_contiguous():
    def kernel(fault):
        return doubling(backward=lambda g, x: raw(g if fault else g.contiguous()).view(x.shape) * 2)

    case = found_by("upstream", double, kernel, randn(6, 8))
    assert "strides of the upstream gradient" in case.diagnosis.cause


def test_a_read_past_the_end_that_is_multiplied_by_zero():
    def kernel(fault):
        return doubling(lambda x: x * 2 + 0 * raw(x.contiguous(), 3 * fault).sum())

    case = found_by("bounds", double, kernel, randn(6, 8), contract={"shapes": "fixed"})
    assert case.diagnosis.cause.startswith("it reads memory outside")


def test_a_write_past_the_end():
    def kernel(fault):
        def forward(x):
            out = x.new_empty(x.shape)
            raw(out, 3 * fault).zero_()
            return out.add_(x * 2)

        return doubling(forward)

    case = found_by("bounds", double, kernel, randn(6, 8), contract={"shapes": "fixed"})
    assert "it writes out of bounds" in case.summary


def test_output_that_is_left_unwritten():
    def forward(x):
        out = torch.empty_like(x)
        out[x > 0] = x[x > 0]
        return out

    kernel = with_backward(forward, lambda upstream, x: upstream * (x > 0))
    assert parity.compare(torch.relu, kernel, randn(6, 8)).verdict == "fail"


def test_assignment_to_part_of_a_tensor_is_no_fault_under_the_guard():
    def by_rows(x):
        out = torch.empty_like(x)
        for row in range(len(x)):
            out[row, :] = x[row] * 2
        return out

    report = parity.compare(double, by_rows, randn(3, 8), probes=["bounds"])
    assert report.verdict == "pass", report.summary


@pytest.mark.parametrize(
    ("kernel", "words"),
    [
        (doubling(lambda x: x.data.mul_(2).clone()), "it changes its input"),
        (doubling(backward=lambda g, x: (x.data.zero_(), g * 2)[1]), "it changes its input"),
        (doubling(backward=lambda g, x: g.data.mul_(2)), "it changes the upstream gradient"),
    ],
)
def test_a_write_to_what_the_caller_owns(kernel, words):
    assert words in parity.compare(double, kernel, randn(6, 8)).summary


def test_an_output_that_is_the_input():
    report = parity.compare(torch.clone, lambda x: x.view(x.shape), randn(6, 8))
    assert "shares memory with its input" in report.summary


def test_a_kernel_behind_a_convolution_gets_channels_last():
    class Pooled(torch.nn.Conv2d):
        def forward(self, x):
            return self.pool(super().forward(x))

        def pool(self, y):
            return y.mean((2, 3))

    reference = Pooled(3, 4, 1)

    def kernel(fault):
        def pool(self, y):
            in_memory = y.is_contiguous(memory_format=torch.channels_last) and fault
            return (y.permute(0, 2, 3, 1).reshape(y.shape) if in_memory else y).mean((2, 3))

        return variant(reference, pool=pool)

    options = {"probes": ["strided"], "diagnose": False}
    found_by("strided", reference, kernel, randn(2, 3, 6, 6), **options)
