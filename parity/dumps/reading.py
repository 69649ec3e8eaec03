"""Reads a dump: one file of tensors, or a folder or a zip archive of such files."""

import io
import pickle
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path, PurePath
from typing import IO

import safetensors.torch
import torch
from torch import Tensor

from parity.comparison.tensor_files import MAX_UNPACKED_BYTES, read_array
from parity.core.errors import SpecError, describe
from parity.dumps import SUFFIXES
from parity.sides import tree

# SGLang writes a file for each pass, and notes the tokens in it.
_PASS = re.compile(r"Pass\d+")


def read_dump(path: str, field: str) -> dict[str, Tensor]:
    """A tensor in a folder is named by its file, and by its name there."""
    top, reading = Path(path), Path(path)
    try:
        tensors: dict[str, Tensor] = {}
        for reading in sorted(top.rglob("*")) if top.is_dir() else [top]:
            if reading == top:
                with top.open("rb") as file:
                    tensors = _tensors_in(file, outermost=True)
            elif reading.suffix in SUFFIXES and reading.is_file():
                if not reading.resolve().is_relative_to(top.resolve()):
                    raise ValueError("it is a link to a file outside the folder")
                with reading.open("rb") as file:
                    tensors |= _under(reading.relative_to(top), _tensors_in(file))
    except Exception as error:  # The readers raise all kinds of errors on a damaged file.
        refused = isinstance(error, pickle.UnpicklingError)
        reason = "it holds objects that could run code" if refused else describe(error)[:200]
        raise SpecError.at(
            field,
            f"Cannot read {reading.name}: {reason.rstrip('.')}. Save a dict of tensors with "
            "safetensors, numpy.savez or torch.save, or a folder of npy files.",
        ) from None
    if not any(tensor.is_floating_point() for tensor in tensors.values()):
        kinds = f" in a file that ends in {', '.join(SUFFIXES)}" if top.is_dir() else ""
        raise SpecError.at(field, f"{top.name} holds no floating-point tensor{kinds}.")
    return tensors


def _under(path: PurePath, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    stem = path.with_suffix("").as_posix()
    return {f"{stem}/{name}".rstrip("/"): tensor for name, tensor in tensors.items()}


def _tensors_in(file: IO[bytes], *, outermost: bool = False) -> dict[str, Tensor]:
    """The format is told from the content, since an upload has no extension."""
    start, size = file.read(9), file.seek(0, io.SEEK_END)
    file.seek(0)
    if start.startswith(b"\x93NUMPY"):
        return {"": read_array(file, size)}
    if start[8:] == b"{":
        return safetensors.torch.load(file.read())
    if not start.startswith(b"PK"):
        raise ValueError("it is in none of the known formats")
    with zipfile.ZipFile(file) as archive:
        # Unpacked, a compressed archive can be a thousand times its size.
        most = max(size, MAX_UNPACKED_BYTES if outermost else min(100 * size, MAX_UNPACKED_BYTES))
        if sum(member.file_size for member in archive.infolist()) > most:
            raise ValueError(f"it unpacks to over the limit of {most:,} bytes")
        if not any(name.endswith("data.pkl") for name in archive.namelist()):
            return dict(_members(archive, SUFFIXES if outermost else (".npy",)))
    file.seek(0)
    loaded = tree.tensors(torch.load(file, map_location="cpu", weights_only=True))
    dense = {name: t.detach() for name, t in loaded.items() if t.layout == torch.strided}
    if any(t.nbytes > max(t.untyped_storage().nbytes(), 2**27) for t in dense.values()):
        raise ValueError("a tensor in it claims far more elements than it holds")
    return dense


def _members(archive: zipfile.ZipFile, suffixes: tuple[str, ...]) -> Iterator[tuple[str, Tensor]]:
    for name in archive.namelist():
        if name.endswith(suffixes):
            yield from _under(PurePath(name), _tensors_in(io.BytesIO(archive.read(name)))).items()


def one_pass(
    tensors: dict[str, Tensor], ids: list[Tensor]
) -> tuple[dict[str, Tensor], bool | None]:
    """The tensors of the pass over these tokens, which are given with padding and without. Also
    whether the dump's own tokens are those; None if it has none."""

    def pass_of(name: str) -> str:
        return found[0] if (found := _PASS.search(name)) else ""

    noted = {n: t.flatten().tolist() for n, t in tensors.items() if n.endswith("input_ids")}
    wanted = [each.flatten().tolist() for each in ids]
    if not (noted and wanted):
        return tensors, None
    chosen = next((pass_of(name) for name, own in noted.items() if own in wanted), None)
    return {n: t for n, t in tensors.items() if chosen in (None, pass_of(n))}, chosen is not None
