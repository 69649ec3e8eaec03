"""A reply on the wire: one message of JSON, then one for each tensor."""

import json
from multiprocessing.connection import Connection
from typing import Any

import torch
from torch import Tensor

from parity.judge.dtypes import dtype_name
from parity.sides.packing import pack, unpack


def encode(reply: dict[str, Any], value: Any = None) -> list[Any]:
    """The messages for `reply` and its `value`."""
    tensors: dict[str, Tensor] = {}
    packed = pack(value, tensors, {})
    layouts = {name: (dtype_name(t.dtype), list(t.shape)) for name, t in tensors.items()}
    head = json.dumps(reply | {"value": packed, "tensors": layouts}).encode()
    return [head, *map(_bytes_of, tensors.values())]


def receive(connection: Connection) -> dict[str, Any]:
    reply: dict[str, Any] = json.loads(connection.recv_bytes())
    tensors = {}
    for name, (dtype, shape) in reply.get("tensors", {}).items():
        tensor = tensors[name] = torch.empty(shape, dtype=getattr(torch, dtype), device="cpu")
        # A short message would leave old memory in place, which may hold the expected values.
        if connection.recv_bytes_into(_bytes_of(tensor)) != tensor.nbytes:
            raise ValueError("a tensor is cut short")
    return reply | {"value": unpack(reply.get("value"), tensors)}


def _bytes_of(tensor: Tensor) -> Any:
    return tensor.reshape(-1).view(torch.uint8).numpy()
