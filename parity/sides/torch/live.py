"""Copies of a model that is running in the user's program, as it is at one call."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn

from parity.sides.torch.copying import as_module, distinct, private_copy
from parity.sides.torch.internals import (
    drop_accumulation_hooks,
    in_backward,
    version,
    without_saved_tensor_hooks,
)
from parity.sides.torch.weights.links import pull
from parity.sides.torch.weights.mapping import (
    WeightMap,
    establish,
    is_learnt,
    requested_links,
    weights_of,
)
from parity.spec.schema import Spec

_ACCELERATE_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
# Where accelerate keeps the forward method that it has wrapped in autocast.
_UNWRAPPED = "_original_forward"


def twin_of(module: nn.Module) -> nn.Module:
    """A copy that shares the weights' memory, and has none of the training loop's additions."""
    twin = private_copy(module, lambda _, tensor: tensor)
    for part in twin.modules():
        if _UNWRAPPED in vars(part):
            part.forward = vars(part).pop(_UNWRAPPED)
    for weight in twin.parameters():
        drop_accumulation_hooks(weight)  # One of these may step the real optimiser.
    return twin


def autocast_dtype(model: Callable[..., Any]) -> torch.dtype | None:
    """What a call of `model`, made now, would be autocast to."""
    if state := _UNWRAPPED in getattr(model, "__dict__", ()) and sys.modules.get(
        "accelerate.state"
    ):
        return _ACCELERATE_DTYPES.get(state.AcceleratorState().mixed_precision)
    kinds = ("cpu", getattr(torch.accelerator.current_accelerator(), "type", "cpu"))
    enabled = [kind for kind in kinds if torch.is_autocast_enabled(kind)]
    return torch.get_autocast_dtype(enabled[-1]) if enabled else None


class Follower:
    """Gives the reference the weights that the live model has now."""

    def __init__(
        self, reference: Callable[..., Any], model: Callable[..., Any], spec: Spec
    ) -> None:
        self._reference, self._model = reference, model
        plain, live = as_module(reference), as_module(model)
        # Equal names count whatever their values; other names are paired while values are equal.
        named = requested_links(spec.candidates[0].weights, plain, live, "weights")
        targets = {link.target.name for link in named}
        inferred = establish(plain, live, []).links
        self._map = WeightMap((*named, *(e for e in inferred if e.target.name not in targets)))
        stored = weights_of(live)
        paired = {id(stored[link.target.name]) for link in self._map.links}
        self._unpaired = {
            name: (tensor, version(tensor))
            for name, tensor in distinct(stored).items()
            if id(tensor) not in paired and is_learnt(name, tensor)
        }

    def left_behind(self) -> list[str]:
        """The model's weights that have changed, and that stand for none of the reference's."""
        return [name for name, (t, before) in self._unpaired.items() if version(t) != before]

    def reference(self) -> Callable[..., Any]:
        twin, live = twin_of(as_module(self._reference)), weights_of(as_module(self._model))
        own = weights_of(twin)
        for name, links in self._map.by_source.items():
            values = pull(links, own[name].shape, live, add=False)
            if values is not None and is_learnt(name, own[name]):
                own[name].data = values.detach()
                own[name].requires_grad_(live[links[0].target.name].requires_grad)
        return twin


def is_recomputing() -> bool:
    """Gradient checkpointing repeats a call during the backward pass."""
    return in_backward()


@contextmanager
def apart_from_the_program() -> Iterator[None]:
    """Outside any checkpointed region, and outside inference mode."""
    with without_saved_tensor_hooks(), torch.inference_mode(False):
        yield
