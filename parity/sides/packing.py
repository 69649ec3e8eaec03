"""Tensors and plain values in a reply or a bundle. Unlike pickle, both are safe to read.

A reply is one message of JSON, then one for each tensor. A bundle is one safetensors file, whose
header holds the JSON and a checksum.
"""

import hashlib
import json
import os
from collections.abc import Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from parity.core.errors import Refusal, SpecError, describe
from parity.judge.dtypes import dtype_name

FORMAT_VERSION = 1
_FIELD = "reference.bundle"


def pack(value: Any, tensors: dict[str, Tensor], names: dict[int, str]) -> Any:
    """`value` as JSON data, with each tensor stored once in `tensors`."""
    if isinstance(value, Tensor):
        if id(value) not in names:
            names[id(value)] = name = str(len(names))
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        strides = None if value.is_contiguous() or 0 in value.stride() else list(value.stride())
        return {"tensor": names[id(value)], "strides": strides, "grad": value.requires_grad}
    if isinstance(value, Mapping):
        return {"mapping": [[key, pack(item, tensors, names)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [pack(item, tensors, names) for item in value]}
    if isinstance(value, list):
        return [pack(item, tensors, names) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise Refusal(
        f"A {type(value).__name__} cannot be stored or sent; pass tensors and plain values."
    )


def unpack(data: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(data, list):
        return [unpack(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "tuple" in data:
        return tuple(unpack(data["tuple"], tensors))
    if "mapping" in data:
        return {
            tuple(k) if isinstance(k, list) else k: unpack(v, tensors) for k, v in data["mapping"]
        }
    tensor = tensors[data["tensor"]]
    if data["strides"] and list(tensor.stride()) != data["strides"]:
        tensor = tensor.new_empty_strided(tensor.shape, data["strides"]).copy_(tensor.detach())
    tensors[data["tensor"]] = tensor.requires_grad_(data["grad"])
    return tensor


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


def _checksum(manifest: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_bundle(path: Path, content: Mapping[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    manifest = json.dumps(pack(content, tensors, {}))
    header = {
        "parity_bundle": str(FORMAT_VERSION),
        "manifest": manifest,
        "sha256": _checksum(manifest, tensors),
    }
    # A failure must not leave half a bundle in the place of a whole one.
    partial = path.with_name(f".{path.name}.{os.getpid()}")
    try:
        save_file(tensors, partial, header)
        partial.replace(path)
    except (OSError, SafetensorError) as error:
        partial.unlink(missing_ok=True)
        raise Refusal(f"Cannot write {path}: {describe(error)}") from None


def read_bundle(path: str) -> dict[str, Any]:
    name, again = Path(path).name, "Copy it again, or make a new one with `parity record`."
    try:
        with safe_open(path, "pt") as file:
            header = file.metadata() or {}
            tensors = {key: file.get_tensor(key) for key in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise SpecError.at(
            _FIELD, f"{name} is truncated, or is not a bundle ({describe(error)}). {again}"
        ) from None
    version = header.get("parity_bundle")
    if version is None:
        raise SpecError.at(_FIELD, f"{name} is a safetensors file but not a bundle. {again}")
    if version != str(FORMAT_VERSION):
        raise SpecError.at(
            _FIELD,
            f"{name} is in format {version}, and this parity reads {FORMAT_VERSION}. Upgrade.",
        )
    if header.get("sha256") != _checksum(header.get("manifest", ""), tensors):
        raise SpecError.at(_FIELD, f"{name} was altered: its checksum does not match. {again}")
    content: dict[str, Any] = unpack(json.loads(header["manifest"]), tensors)
    return content
