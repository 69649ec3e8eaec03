"""The real `MultiheadAttention` of fairseq 0.12.2, unmodified, with the plain module's weights."""

import sys
from functools import cache, partial
from importlib.util import module_from_spec, spec_from_file_location
from types import ModuleType
from typing import Any

import torch
from torch import nn

from parity.core.errors import Refusal
from parity.models.fairseq_mha import install
from parity.models.fairseq_mha.fused import gathered, kept_ranges
from parity.models.fairseq_mha.plain import MultiheadAttention
from parity.sides.torch.context import Context

_KEYS_NOT_IN_FAIRSEQ = {"keep_heads", "layout", "block_size"}


@cache
def load_fairseq() -> Any:
    """`fairseq.modules.multihead_attention`, with `sys.modules` left as it was found.

    Its two parent packages are empty stubs, because their `__init__` files fail on Python 3.11.
    """
    if not install.is_intact(install.FOLDER):
        raise Refusal(f"fairseq 0.12.2 is not installed, or was changed. Run: {install.COMMAND}")
    packages = ("fairseq", "fairseq.modules")
    before = {name: sys.modules.pop(name, None) for name in (*packages, *install.MODULES)}
    try:
        sys.modules.update({name: ModuleType(name) for name in packages})
        for name in install.MODULES:
            spec = spec_from_file_location(name, install.file_of(name, install.FOLDER))
            assert spec is not None and spec.loader is not None
            module = sys.modules[name] = module_from_spec(spec)
            spec.loader.exec_module(module)
        return module
    finally:
        for name, previous in before.items():
            sys.modules.pop(name, None)
            if previous is not None:
                sys.modules[name] = previous


def delegated(plain: MultiheadAttention, context: Context, *, by_hand: bool = False) -> nn.Module:
    config, like = plain.config, plain.out_proj.weight
    by_hand = by_hand or bool(config.keep_heads)  # A pruned module cannot be delegated.
    if config.layout is not None:
        raise Refusal("fairseq needs xformers on a GPU for a layout. Use blocksparse or fused.")
    if by_hand and config.add_bias_kv:
        raise Refusal("fairseq 0.12.2 fails on add_bias_kv when it prunes or computes by hand.")
    if not config.bias and (config.keep_heads or not by_hand):
        raise Refusal("fairseq 0.12.2 fails on bias: false when it prunes or delegates to torch.")

    with torch.random.fork_rng(devices=[]):
        real = load_fairseq().MultiheadAttention(**config.model_dump(exclude=_KEYS_NOT_IN_FAIRSEQ))
    real.to(like.dtype).load_state_dict(plain.state_dict())
    if config.keep_heads:
        ranges = kept_ranges(plain)
        real._adaptive_prune_heads([(start, start + length) for start, length in ranges])
        real.weight_links = gathered("out_proj.weight", ["out_proj.weight"], ranges, 1)
        for name in (f"{letter}_proj.{kind}" for letter in "qkv" for kind in ("weight", "bias")):
            real.weight_links += gathered(name, [name], ranges, 0)
    if by_hand:
        real._set_skip_embed_dim_check()
    assert isinstance(real, nn.Module)
    return real.to(like.device).train(plain.training)


manual = partial(delegated, by_hand=True)
