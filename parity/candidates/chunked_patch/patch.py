"""An opt-in, reversible replacement of `F.scaled_dot_product_attention`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from parity.models.attention import transformers_sdpa
from parity.models.sdpa import BLOCK
from parity.models.sdpa.chunked import chunked_attention
from parity.sides.torch.context import Context


@contextmanager
def chunked_sdpa(*, query_block: int = BLOCK, key_block: int = BLOCK) -> Iterator[None]:
    """Inside this block, and for the whole process, torch's SDPA is chunked attention.

    The original stays reachable as `F.scaled_dot_product_attention.__wrapped__`. Code that has
    bound it to a name of its own keeps it.
    """
    original, fast_path = F.scaled_dot_product_attention, torch.backends.mha.get_fastpath_enabled()
    kernel = partial(chunked_attention, query_block=query_block, key_block=key_block)
    F.scaled_dot_product_attention = update_wrapper(kernel, original)
    # Without gradients, torch's own attention layers would take a kernel that bypasses SDPA.
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        F.scaled_dot_product_attention = original
        torch.backends.mha.set_fastpath_enabled(fast_path)


def _patched(
    blocks: dict[str, int], forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    with chunked_sdpa(**blocks):
        return forward(*args, **kwargs)


def build(module: nn.Module, context: Context) -> nn.Module:
    """The same module, so that its names and methods stay, with the patch on during its calls."""
    transformers_sdpa(module, context)
    forward = partial(_patched, context.options.model_dump(), module.forward)
    module.forward = update_wrapper(forward, module.forward)
    return module
