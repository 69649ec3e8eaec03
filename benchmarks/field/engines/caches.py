"""Writes to a paged cache through a slot mapping. Neither side returns anything."""

# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# mypy: disable-error-code="import-untyped"

import torch
import triton
import triton.language as tl
from torch import Tensor

from .build import (
    FP8,
    FP8_MAX,
    Args,
    bf16,
    fp16,
    need_16_bits,
    need_dense,
    next_power,
    pair,
    within,
)


@triton.jit
def _store(
    key, value, key_cache, value_cache, slots, width, BLOCK: tl.constexpr, FAULT: tl.constexpr
):
    token, d = tl.program_id(0), tl.arange(0, BLOCK)
    slot = tl.load(slots + token)
    first = 1 if FAULT else 0
    if slot < first:
        return
    live = d < width
    tl.store(key_cache + slot * width + d, tl.load(key + token * width + d, mask=live), mask=live)
    tl.store(
        value_cache + slot * width + d, tl.load(value + token * width + d, mask=live), mask=live
    )


def store(
    fault: bool,
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
) -> None:
    need_dense(torch.float16, key, value, key_cache, value_cache)
    need_dense(torch.int64, slot_mapping)
    pages, page, heads, width = key_cache.shape
    assert key_cache.shape == value_cache.shape and key.shape == value.shape
    assert key.shape[1:] == (heads, width) and len(slot_mapping) <= len(key)
    assert within(slot_mapping, -1, pages * page)
    _store[(len(slot_mapping),)](
        key, value, key_cache, value_cache, slot_mapping,
        heads * width, next_power(heads * width), fault,
    )  # fmt: skip


def plain_store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor
) -> None:
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, key_cache.shape[1])
            key_cache[page, offset] = key[token]
            value_cache[page, offset] = value[token]


def store_inputs() -> Args:
    slots = torch.tensor([17, 3, 40, 41, 9, -1])
    return fp16(6, 2, 12), fp16(6, 2, 12), fp16(6, 8, 2, 12), fp16(6, 8, 2, 12), slots


def _to_fp8(x: Tensor) -> Tensor:
    return x.clamp(-FP8_MAX, FP8_MAX).to(FP8)


@torch.no_grad()
def store_latent(
    fault: bool, kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, scale: Tensor
) -> None:
    need_16_bits(kv_c, k_pe)
    need_dense(FP8, kv_cache)
    rows, rank = kv_cache.view(torch.uint8).flatten(0, 1), kv_c.shape[1]
    assert len(kv_c) == len(k_pe) == len(slot_mapping) and rank + k_pe.shape[1] == rows.shape[1]
    assert within(slot_mapping, -1, len(rows)) and scale.numel() == 1
    live = slot_mapping >= 0
    slots = slot_mapping[live]
    assert len(slots.unique()) == len(slots)
    rows[slots, :rank] = _to_fp8(kv_c[live].float() / scale.float()).view(torch.uint8)
    rotary = k_pe[live].float() / (1.0 if fault else scale.float())
    rows[slots, rank:] = _to_fp8(rotary).view(torch.uint8)


def plain_store_latent(
    kv_c: Tensor, k_pe: Tensor, kv_cache: Tensor, slot_mapping: Tensor, scale: Tensor
) -> None:
    joined = torch.cat([kv_c, k_pe], -1).float() / scale
    for token, slot in enumerate(slot_mapping.tolist()):
        if slot >= 0:
            page, offset = divmod(slot, kv_cache.shape[1])
            kv_cache[page, offset] = joined[token].clamp(-FP8_MAX, FP8_MAX).to(kv_cache.dtype)


def latent_inputs(tokens: int = 7, page: int = 4, rank: int = 32, rotary: int = 8) -> Args:
    pages = tokens // page + 3
    cache = torch.randn(pages, page, rank + rotary).to(FP8)
    slots = torch.randperm(pages * page)[:tokens]
    return bf16(tokens, rank), bf16(tokens, rotary), cache, slots, torch.tensor(0.1)


ENTRIES = [
    *pair(
        "cache-write",
        "Triton write of keys and values by slot, after vLLM's test_reshape_and_cache_flash.",
        ("slot-zero", "slot 0 is skipped as if it were padding, like -1."),
        plain_store,
        store,
        store_inputs,
    ),
    *pair(
        "latent-cache-write",
        "Write of a latent and its rotary part as float8, after vLLM's test_concat_and_cache_mla.",
        ("unscaled-part", "the rotary part is stored without being divided by the scale."),
        plain_store_latent,
        store_latent,
        latent_inputs,
        sizes=True,
    ),
]
