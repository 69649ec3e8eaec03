"""Users' own inputs and upstream gradients, from safetensors or npz. Pickle is never read."""

import math
import zipfile
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import torch
from numpy.lib import format as npy
from safetensors.torch import load_file
from torch import Tensor

from parity.comparison.model import Model
from parity.core.errors import SpecError, describe, shown, unknown_name
from parity.sides.example import Example

# What an npz file may unpack to; a compressed one can claim a thousand times its size.
MAX_UNPACKED_BYTES = 4 * 2**30


def read_tensors(path: str, field: str) -> dict[str, Tensor]:
    """The format is told from the content, since an upload has no extension."""
    try:
        with Path(path).open("rb") as file:
            start = file.read(9)
        if start.startswith(b"PK"):
            tensors = _read_npz(path, field)
        elif start[8:] == b"{":
            tensors = load_file(path)
        else:
            raise _unreadable(path, field, "it is neither safetensors nor npz")
    except SpecError:
        raise
    except Exception as error:  # The readers raise all kinds of errors on a damaged file.
        raise _unreadable(path, field, describe(error)) from None
    if not tensors:
        raise SpecError.at(field, f"{Path(path).name} holds no tensor.")
    return tensors


def _unreadable(path: str, field: str, reason: str) -> SpecError:
    return SpecError.at(
        field,
        f"Cannot read {Path(path).name}: {reason.rstrip('.')}. Save named tensors with "
        "safetensors.torch.save_file or numpy.savez.",
    )


def _read_npz(path: str, field: str) -> dict[str, Tensor]:
    with zipfile.ZipFile(path) as archive:
        members = archive.infolist()
        if any(member.filename.endswith("data.pkl") for member in members):
            raise _unreadable(path, field, "it is a pickle from torch.save, which could run code")
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise _unreadable(
                path, field, f"it unpacks to over the limit of {MAX_UNPACKED_BYTES:,} bytes"
            )
        tensors = {}
        for member in members:
            try:
                with archive.open(member) as file:
                    array = read_array(file, member.file_size)
                tensors[member.filename.removesuffix(".npy")] = array
            except Exception as error:
                reason = (
                    f"its member {shown(member.filename)} is not a sound array ({describe(error)})"
                )
                raise _unreadable(path, field, reason) from None
    return tensors


def read_array(file: IO[bytes], size: int) -> Tensor:
    """From an npy file of `size` bytes."""
    # numpy would allocate whatever the header claims.
    is_first_version = npy.read_magic(file) == (1, 0)
    read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    claimed, held = math.prod(shape) * dtype.itemsize, size - file.tell()
    # With bytes left unread, an archive's checksum would not be checked.
    if claimed != held and not dtype.hasobject:
        raise ValueError(f"it claims {claimed:,} bytes and holds {held:,}")
    file.seek(0)
    array = npy.read_array(file, allow_pickle=False)
    if dtype.str == "|V2":  # This is how JAX's bfloat16 arrays are saved.
        return torch.from_numpy(array.view("int16")).view(torch.bfloat16)
    return torch.from_numpy(array.astype(array.dtype.newbyteorder("=")))


def with_inputs(model: Model, example: Example, loaded: dict[str, Tensor]) -> Example:
    """`example` with the user's tensors as its arguments, and the other arguments sized to them."""
    example = _resized(model, example, loaded)
    slots = {**example.tensors(), **{k: v for k, v in example.kwargs.items() if v is None}}
    for name in loaded:
        if name not in slots:
            raise SpecError.at("data.inputs", unknown_name("input", name, slots))

    def put(name: str, old: Any) -> Any:
        if name not in loaded:
            # Labels that were drawn with other tokens do not fit these, nor their padding.
            return None if name == "labels" and loaded.keys() & set(example.data) else old
        new = loaded[name]
        if isinstance(old, Tensor) and name in example.data:
            if new.ndim != old.ndim or new.is_floating_point() != old.is_floating_point():
                raise SpecError.at(
                    "data.inputs",
                    f"{name} is {new.dtype} {list(new.shape)}, but the model takes a tensor like "
                    f"{old.dtype} {list(old.shape)}.",
                )
            return new if new.is_floating_point() else new.to(old.dtype)
        return new

    return replace(example.map_leaves(put), real={})


def _resized(model: Model, example: Example, loaded: dict[str, Tensor]) -> Example:
    name = next((name for name in example.data if name in loaded and name in example.axes), None)
    if name is None:
        return example
    sizes = dict(zip(example.axes[name], loaded[name].shape, strict=False))
    changes = {"batch": sizes.get("batch"), "seq_len": sizes.get("position"), "padding": "none"}
    known = model.case.family.inputs.model_fields
    return model.example(model.vary({k: v for k, v in changes.items() if v and k in known}))


def with_upstream(example: Example, loaded: dict[str, Tensor], outputs: list[str]) -> Example:
    for name in loaded:
        if name not in outputs:
            raise SpecError.at("data.upstream", unknown_name("output", name, outputs))
    return replace(example, upstream=loaded)
