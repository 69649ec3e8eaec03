"""Installs the part of fairseq 0.12.2 that the `fairseq` implementations run.

    python -m parity.models.fairseq_mha.install

fairseq neither builds without a compiler nor imports on Python 3.11, but its attention needs only
torch and five files. They come from a wheel for Python 3.8, whose compiled parts are never loaded.
"""

import hashlib
import subprocess
import sys
import tempfile
from pathlib import Path

COMMAND = "python -m parity.models.fairseq_mha.install"
#: Outside site-packages, where it would shadow or break a fairseq of the user's own.
FOLDER = Path(sys.prefix, "share", "parity", "fairseq-0.12.2")
#: The modules, each after those that it imports, with the SHA-256 of its file.
MODULES = {
    "fairseq.utils": "43f3ad422fe10996e66c0bb80d8269b9cab0c810f10256143fd8d4979fff663b",
    "fairseq.incremental_decoding_utils": (
        "c4b4392a4ccf218ee0efa9f2f9c878606c6459f6b489235eaf47367231890de3"
    ),
    "fairseq.modules.fairseq_dropout": (
        "59d0000b9a9b5eb50592bf0b5d308a0397946468bd0f59224cc407cd28b4d0c5"
    ),
    "fairseq.modules.quant_noise": (
        "054195f1ccdb8e4a0fa9ba289377a394ef78db5a1411e794b3ae635d5489fb26"
    ),
    "fairseq.modules.multihead_attention": (
        "80151fab89e2f78940aca9663d51f38f1f26c15037b12734a4839d8a99e7d8a1"
    ),
}
_WHEEL = "--no-deps --only-binary=:all: --python-version 3.8 --platform manylinux1_x86_64"


def file_of(module: str, folder: Path) -> Path:
    return folder.joinpath(*module.split(".")).with_suffix(".py")


def is_intact(folder: Path) -> bool:
    return all(
        (path := file_of(module, folder)).is_file()
        and hashlib.sha256(path.read_bytes()).hexdigest() == digest
        for module, digest in MODULES.items()
    )


def install(folder: Path = FOLDER) -> None:
    if is_intact(folder):
        return
    with tempfile.TemporaryDirectory() as scratch:
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-compile", *_WHEEL.split()]
        subprocess.run([*pip, "--target", scratch, "fairseq==0.12.2"], check=True)
        if not is_intact(Path(scratch)):
            raise OSError("the package index gave files with other hashes than those published")
        for module in MODULES:
            file_of(module, folder).parent.mkdir(parents=True, exist_ok=True)
            file_of(module, folder).write_bytes(file_of(module, Path(scratch)).read_bytes())


if __name__ == "__main__":
    try:
        install()
    except (OSError, subprocess.CalledProcessError) as error:
        sys.exit(f"Could not install fairseq 0.12.2 into {FOLDER}: {error}")
