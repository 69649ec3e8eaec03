"""A reference's results as data that a bundle can hold, and back."""

from collections.abc import Mapping
from typing import Any

import torch

from parity.runners.devices import float64_device
from parity.runners.torch.instance import Key, Results


def as_data(results: Results) -> dict[str, Any]:
    return {
        "tensors": {tuple(key): tensor for key, tensor in results.tensors.items()},
        "others": {name: text for name, text in results.others.items() if isinstance(text, str)},
        "changed_inputs": results.changed_inputs,
        "in_bfloat16": results.in_bfloat16,
        "spreads": results.spreads,
        "peaks": results.peaks,
    }


def from_data(data: Mapping[str, Any], device: torch.device) -> Results:
    device = float64_device(device)
    tensors = {Key(*key): t if t is None else t.to(device) for key, t in data["tensors"].items()}
    return Results(**{**data, "tensors": tensors})
