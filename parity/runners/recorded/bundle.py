"""The bundle file: one safetensors file, whose header holds a JSON manifest and a checksum."""

import hashlib
import json
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from parity.core.errors import Refusal, SpecError, describe

FORMAT_VERSION = 1
_FIELD = "reference.bundle"


def _pack(value: Any, tensors: dict[str, Tensor], names: dict[int, str]) -> Any:
    """`value` as JSON data, with each tensor stored once in `tensors`."""
    if isinstance(value, Tensor):
        if id(value) not in names:
            names[id(value)] = name = str(len(names))
            tensors[name] = value.detach().cpu().clone(memory_format=torch.contiguous_format)
        strides = None if value.is_contiguous() or 0 in value.stride() else list(value.stride())
        return {"tensor": names[id(value)], "strides": strides, "grad": value.requires_grad}
    if isinstance(value, Mapping):
        return {"mapping": [[key, _pack(item, tensors, names)] for key, item in value.items()]}
    if isinstance(value, tuple):
        return {"tuple": [_pack(item, tensors, names) for item in value]}
    if isinstance(value, list):
        return [_pack(item, tensors, names) for item in value]
    if value is None or isinstance(value, str | int | float):
        return value
    raise Refusal(f"A bundle cannot hold a {type(value).__name__}; pass tensors and plain values.")


def _unpack(data: Any, tensors: dict[str, Tensor]) -> Any:
    if isinstance(data, list):
        return [_unpack(item, tensors) for item in data]
    if not isinstance(data, dict):
        return data
    if "tuple" in data:
        return tuple(_unpack(data["tuple"], tensors))
    if "mapping" in data:
        return {
            tuple(k) if isinstance(k, list) else k: _unpack(v, tensors) for k, v in data["mapping"]
        }
    tensor = tensors[data["tensor"]]
    if data["strides"] and list(tensor.stride()) != data["strides"]:
        tensor = tensor.new_empty_strided(tensor.shape, data["strides"]).copy_(tensor.detach())
    tensors[data["tensor"]] = tensor.requires_grad_(data["grad"])
    return tensor


def _checksum(manifest: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(manifest.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        digest.update(tensor.reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def write_bundle(path: Path, content: Mapping[str, Any]) -> None:
    tensors: dict[str, Tensor] = {}
    manifest = json.dumps(_pack(content, tensors, {}))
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
    content: dict[str, Any] = _unpack(json.loads(header["manifest"]), tensors)
    return content
