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
from parity.sides.packing import pack, unpack

FORMAT_VERSION = 1
_FIELD = "reference.bundle"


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
