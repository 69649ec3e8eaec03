"""Fast 16-bit matrix products, on a CPU that has no instructions for them.

There torch sums in float32 and rounds once, in a plain loop that is up to 100 times slower than
its float32 product. This does the same arithmetic with that product, a slice at a time.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from parity.sides.torch.arithmetic.slices import product_into, times, times_transposed
from parity.sides.torch.internals import has_native_products, replaced_cpu_kernel

# Elements of the largest operand. Smaller products are left to torch.
_LARGE = 2**16


def _product(first: Tensor, second: Tensor) -> Tensor:
    fits = first.ndim == second.ndim == 2 and first.shape[1] == len(second)
    half = first.dtype == second.dtype and first.dtype in (torch.bfloat16, torch.float16)
    if fits and half and first.numel() and second.numel():
        if len(first) > len(second) and len(first) * second.shape[1] >= _LARGE:
            result = first.new_empty(len(first), second.shape[1])
            return product_into(result, first.float(), second.float())
        if second.numel() >= _LARGE and second.is_contiguous():
            return times(first.float(), second).to(first.dtype)
        if second.numel() >= _LARGE:
            return times_transposed(first.float(), second.T).to(first.dtype)
    return torch.mm(first, second, out=first.new_empty(0))  # Torch's own kernel.


@contextmanager
def fast_half_products(dtype: torch.dtype) -> Iterator[None]:
    if dtype.itemsize > 2 or has_native_products(dtype):
        yield
    else:
        with replaced_cpu_kernel("mm", _product):
            yield
