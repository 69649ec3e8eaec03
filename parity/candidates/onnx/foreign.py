"""Pairs the inputs and outputs of a user's file with the module's."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parity.candidates.building import Slot, put_tensors
from parity.core.errors import Refusal
from parity.sides import tree


def feed(wanted: Sequence[str], inputs: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """By name, or by position if no name is shared. What a tokenizer would add is filled in."""
    if not inputs.keys() & set(wanted):
        inputs = dict(zip(wanted, inputs.values(), strict=False))
    tensors = dict(inputs)
    if (ids := inputs.get("input_ids")) is not None:
        tensors.setdefault("attention_mask", torch.ones_like(ids))
        tensors.setdefault("token_type_ids", torch.zeros_like(ids))
        tensors.setdefault("position_ids", torch.arange(ids.shape[-1]).expand(ids.shape))
    if missing := [name for name in wanted if name not in tensors]:
        raise Refusal(
            f"the file takes {', '.join(missing[:4])}, and the model's inputs are "
            f"{', '.join(inputs)}; export it with those alone, and without a cache"
        )
    return tensors


def arrange(outline: Any, results: Mapping[str, Tensor]) -> Any:
    """The file's `results` in the `outline` of the module's, by name or else by position.
    One that the file lacks is None, and is reported as missing."""
    slots = {slot: name for name, slot in tree.leaves(outline) if isinstance(slot, Slot)}
    found: list[Tensor | None] = [results.get(slots[slot]) for slot in sorted(slots)]
    if all(tensor is None for tensor in found):
        found = [*results.values(), *found][: len(found)]
    return put_tensors(outline, found)
