"""Incremental decoding in fairseq's manner: the caller owns a dict, each module an entry in it."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

IncrementalState = dict[str, dict[str, Any]]


def join_padding(new: Tensor | None, old: Tensor | None, length: int) -> Tensor | None:
    """The (B, length) padding flags of cached keys and then new ones. A step that came with no
    mask had no padding."""
    if old is not None and new is not None:
        return torch.cat([old != 0, new != 0], dim=1)
    if old is not None:
        return F.pad(old != 0, (0, length - old.shape[1]))
    return None if new is None else F.pad(new != 0, (length - new.shape[1], 0))


class CachedAttention(nn.Module):
    """The cache holds `prev_key` and `prev_value`, (B, H, S, D), and `prev_key_padding_mask`."""

    def reorder_incremental_state(
        self, incremental_state: IncrementalState, new_order: Tensor
    ) -> IncrementalState:
        """Keep these rows of the batch, in this order. Unlike fairseq, this also moves the rows of
        an encoder-decoder cache when their number stays the same."""
        entry = self._entry(incremental_state)
        for name, cached in entry.items():
            if isinstance(cached, Tensor):
                entry[name] = cached.index_select(0, new_order)
        return incremental_state

    def _entry(self, state: IncrementalState | None) -> dict[str, Any]:
        """This module's cache entry, not shared with its copies. A temporary one if no `state`."""
        return {} if state is None else state.setdefault(f"{id(self)}.attn_state", {})

    @staticmethod
    def _append(entry: dict[str, Any], key: Tensor, value: Tensor, padding: Tensor | None) -> None:
        if "prev_key" in entry:
            key = torch.cat([entry["prev_key"], key], dim=2)
            value = torch.cat([entry["prev_value"], value], dim=2)
        padding = join_padding(padding, entry.get("prev_key_padding_mask"), key.shape[2])
        entry.update(prev_key=key, prev_value=value, prev_key_padding_mask=padding)

    @staticmethod
    def _advance(entry: dict[str, Any], queries: int) -> int:
        """The position of this step's first query, which picks its rows of a layout."""
        first: int = entry.get("queries", 0)
        entry["queries"] = first + queries
        return first
