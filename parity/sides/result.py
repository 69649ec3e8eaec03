"""What a runner gives back, and its form as plain data for a file or another process."""

import sys
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from parity.judge.dtypes import float64_device
from parity.judge.statistics import Distance
from parity.report.tensors import is_gradient
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.narrow_floats import decoded
from parity.sides.request import ModuleCall
from parity.sides.shards import Shard, furthest

# A cache holds layers, which hold tensors; that of an encoder and a decoder holds two caches.
_DEPTH = 3


class Key(NamedTuple):
    """Identifies a tensor. `kind` is that of its row in the report."""

    kind: str
    name: str

    @property
    def is_gradient(self) -> bool:
        return is_gradient(self.kind)


@dataclass
class NoiseEstimate:
    """What reruns of the reference on slightly perturbed values showed."""

    #: The worst error that rounding caused, or could have caused, in each tensor.
    errors: dict[Key, Distance] = field(default_factory=dict)
    #: Where integer outputs changed.
    unstable: dict[Key, Tensor] = field(default_factory=dict)
    #: How many reruns are still to be made.
    remaining: int = 0


@dataclass
class Result:
    """Bundles store these fields by name, so a name must not change."""

    #: A gradient that was asked for and did not come is None.
    tensors: dict[Key, Tensor | None] = field(default_factory=dict)
    #: Outputs that are text, by name; and the type of each that cannot be compared.
    others: dict[str, str] = field(default_factory=dict)
    objects: dict[str, str] = field(default_factory=dict)
    changed_inputs: list[str] = field(default_factory=list)
    #: From a pass with gradients, the floating-point outputs that autograd does not track.
    detached: list[str] = field(default_factory=list)
    #: By output, an input or an earlier output whose memory it shares.
    aliases: dict[str, str] = field(default_factory=dict)
    #: From a guarded run, the tensors next to which something was written.
    overrun: list[str] = field(default_factory=list)
    #: The clocks and comparisons that the side has replaced, in a process of its own.
    tampered: list[str] = field(default_factory=list)
    drew_random: bool = False
    #: Gradients also reached trainable tensors that stand for none of the reference's.
    has_unmapped_gradients: bool = False
    #: Those tensors hold more numbers than the reference's unpaired weights do, so some may be
    #: derived from a paired weight that the side keeps and never uses.
    has_extra_trainable_weights: bool = False
    #: How many more; None if that is not known.
    extra_trainable_elements: int | None = None
    #: The side stores tensors that stand for none of the reference's.
    has_derived_weights: bool = False
    events: list[str] = field(default_factory=list)
    #: Those of the events that the side's own code called, each once.
    operators: list[str] = field(default_factory=list)
    #: What the side's own Python computed and loaded. See `instructions.py`.
    instructions: list[str] = field(default_factory=list)
    module_inputs: dict[ModuleCall, Example] = field(default_factory=dict)
    #: From a widened run. Dtypes that results came in even so: from NumPy, say, or a kernel.
    narrow_dtypes: list[str] = field(default_factory=list)
    #: What was cast to bfloat16: `tables`, other `values`, or both.
    in_bfloat16: list[str] = field(default_factory=list)
    #: For each attention softmax, the standard deviation of a row's scores.
    spreads: list[float] = field(default_factory=list)
    #: From a runner that cannot make the reruns now, and has them recorded.
    noise: NoiseEstimate | None = None
    #: Under the side's own names.
    inner_values: dict[str, Tensor] = field(default_factory=dict)
    #: From several processes: what each holds of each tensor.
    shards: dict[Key, list[Shard]] = field(default_factory=dict)

    def __getitem__(self, key: Key) -> Tensor:
        """A tensor that is known to have come."""
        tensor = self.tensors[key]
        assert tensor is not None
        return tensor

    @property
    def outputs(self) -> dict[str, Tensor]:
        return self.of_kind("output")

    def of_kind(self, kind: str) -> dict[str, Tensor]:
        return {k.name: t for k, t in self.tensors.items() if k.kind == kind and t is not None}

    @property
    def gradients(self) -> dict[Key, Tensor]:
        return {k: t for k, t in self.tensors.items() if k.is_gradient and t is not None}

    def show_worst_copies(self, expected: "Result") -> None:
        """Where ranks hold copies that differ, keep the one furthest from what is `expected`."""
        for key, shards in self.shards.items():
            if (target := expected.tensors.get(key)) is not None:
                self.tensors[key] = furthest(self[key], shards, target)

    def add_outputs(self, returned: object) -> dict[str, Tensor]:
        """Store a copy of all that a side returned. Returns the tensors, with their graph."""
        outputs = {}
        for name, leaf in named_outputs(returned).items():
            if isinstance(leaf, int | float) or hasattr(leaf, "__array_interface__"):
                leaf = torch.as_tensor(leaf)
            elif hasattr(leaf, "__dlpack__") and not isinstance(leaf, Tensor):
                leaf = from_dlpack(leaf)
            if isinstance(leaf, Tensor):
                outputs[name] = dense_and_real(leaf)
                # A copy, since a side may write its next result to the same memory.
                self.tensors[Key("output", name)] = outputs[name].detach().clone()
            elif isinstance(leaf, str | bytes | torch.dtype):
                self.others[name] = leaf if isinstance(leaf, str) else repr(leaf)
            elif _is_cache(leaf) and (held := _tensors_in(leaf, name, _DEPTH)):
                # Not outputs: they get no upstream gradient, and a side may lay them out otherwise.
                floats = ((n, t) for n, t in held.items() if t.is_floating_point() and t.numel())
                self.tensors |= {Key("cache", n): decoded(t.detach()).clone() for n, t in floats}
            elif leaf is not None:
                self.objects[name] = type(leaf).__name__
        return outputs

    def to_data(self) -> dict[str, Any]:
        tensors = {tuple(key): t if t is None else t.cpu() for key, t in self.tensors.items()}
        stated = {name: value for name, value in vars(self).items() if value or type(value) is int}
        return stated | {"tensors": tensors}

    @classmethod
    def from_data(cls, data: Mapping[str, Any], device: torch.device) -> "Result":
        place = float64_device(device)
        tensors = {Key(*k): t if t is None else t.to(place) for k, t in data["tensors"].items()}
        known = {each.name for each in fields(cls)} - {"tensors"}  # A bundle may hold others.
        result = cls(tensors, **{name: value for name, value in data.items() if name in known})
        shards = tree.map_tensors(lambda _, tensor: tensor.to(place), result.shards)
        result.shards = {Key(*key): [Shard(*each) for each in own] for key, own in shards.items()}
        return result


def dense_and_real(tensor: Tensor) -> Tensor:
    tensor = decoded(tensor.to_padded_tensor(0.0) if tensor.is_nested else tensor.to_dense())
    return torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor


def named_outputs(returned: object) -> dict[str, Any]:
    has_names = isinstance(returned, Mapping) or not isinstance(returned, tuple | list | Tensor)
    found: dict[str, Any] = {}
    for name, leaf in tree.leaves(returned, "" if has_names else "output"):
        inside = {} if _is_cache(leaf) else _tensors_in(leaf, name, _DEPTH)
        found |= inside or {name or "output": leaf}
    return found


def held_tensors(example: Example) -> dict[str, Tensor]:
    """The tensors inside those arguments that are objects, such as a cache."""
    found: dict[str, Tensor] = {}
    example.map_leaves(lambda name, leaf: found.update(_tensors_in(leaf, name, _DEPTH)))
    return found


def _is_cache(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("transformers.cache_utils"), "Cache", ()))


def _tensors_in(value: object, name: str, depth: int) -> dict[str, Tensor]:
    """Those among an object's attributes, and theirs."""
    if hasattr(value, "__dlpack__") or callable(value) or not depth:
        return {}
    slots = (slot for kind in type(value).__mro__ for slot in vars(kind).get("__slots__", ()))
    attributes = {slot: getattr(value, slot, None) for slot in slots} | getattr(
        value, "__dict__", {}
    )
    found: dict[str, Tensor] = {}
    for path, leaf in tree.leaves(attributes, name):
        found |= {path: leaf} if isinstance(leaf, Tensor) else _tensors_in(leaf, path, depth - 1)
    return found
