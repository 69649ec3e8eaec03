"""Sees a rank's tensors alike, whether they are its own or spread by DTensor."""

from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from torch.distributed.tensor import DTensor, distribute_tensor

from parity.sides.result import Key, dense_and_real
from parity.sides.shards import Shard
from parity.sides.torch.copying import distinct, stored_tensors
from parity.sides.torch.weights.links import push
from parity.sides.torch.weights.mapping import WeightMap


def whole(tensor: Tensor) -> Tensor:
    """For a DTensor, every rank must call this."""
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def plain_copy(tensor: Tensor) -> Tensor:
    """On the host, and of no subclass, so that it can be sent."""
    values = dense_and_real(whole(tensor.detach()))
    return torch.empty(values.shape, dtype=values.dtype, device="cpu").copy_(values)


def reshard(module: nn.Module) -> None:
    """After a pass with no backward, FSDP leaves gathered tensors in the place of its shards."""
    for part in module.modules():
        if isinstance(part, FSDPModule):
            part.reshard()


def stored(module: nn.Module) -> dict[str, Tensor]:
    reshard(module)
    found = distinct(stored_tensors(module))
    return {name: tensor for name, tensor in found.items() if tensor.is_floating_point()}


def _held(tensor: Tensor) -> Tensor:
    """In the whole shape, 1 where this rank stores the element."""
    if not isinstance(tensor, DTensor):
        return torch.ones(tensor.shape, dtype=torch.float32, device="cpu")
    rank, marks = dist.get_rank(), torch.zeros_like(tensor.detach(), dtype=torch.float32)
    assert isinstance(marks, DTensor)
    marks.to_local().fill_(rank)
    return (plain_copy(marks) == rank).float()


class Holdings:
    """One build's tensors, under the names and in the shapes of the reference's."""

    def __init__(
        self, module: nn.Module, weight_map: WeightMap, plain: Mapping[str, Tensor]
    ) -> None:
        self._map, self._plain = weight_map, plain
        self.trained = {name: t for name, t in stored(module).items() if t.requires_grad}
        marks = {name: _held(tensor) for name, tensor in self.trained.items()}
        self._held = {
            name: None if part.all() else part > 0
            for name, part in weight_map.as_plain(marks, plain, add=False).items()
        }

    def shards(self, values: Mapping[str, Tensor], *, add: bool = False) -> dict[str, Shard]:
        """`values` has a tensor in the shape of each of some of the trained ones."""
        copies = {name: plain_copy(t) for name, t in values.items()}
        pulled = self._map.as_plain(copies, self._plain, add=add)
        return {name: Shard(dist.get_rank(), t, self._held[name]) for name, t in pulled.items()}

    def take_gradients(self) -> tuple[dict[Key, list[Shard]], bool]:
        """The gradients, and whether a tensor with no counterpart in the reference got one."""
        found = {name: t.grad for name, t in self.trained.items() if t.grad is not None}
        shards = self.shards(found, add=True)
        self.set_gradients({})
        paired = {link.target.name for link in self._map.links}
        by_key = {
            Key("param_grad", name): [shards[name]] if name in shards else [] for name in self._held
        }
        return by_key, not found.keys() <= paired

    def set_gradients(self, gradients: Mapping[str, Tensor]) -> None:
        """From whole gradients of the reference's weights."""
        given = {link.target.name for link in self._map.links if link.source.name in gradients}
        own = {
            name: torch.zeros(t.shape, dtype=t.dtype, device=t.device)
            for name, t in self.trained.items()
            if name in given
        }
        push([link for link in self._map.links if link.target.name in own], gradients, own)
        for name, tensor in self.trained.items():
            gradient: Any = own.get(name)
            if gradient is not None and isinstance(tensor, DTensor):
                mesh, placements = tensor.device_mesh, tensor.placements
                gradient = distribute_tensor(gradient, mesh, placements, src_data_rank=None)
            tensor.grad = gradient
