"""What each release stored, oldest first. `make_released.py` wrote them."""

import gzip
from pathlib import Path

RELEASES = [Path(__file__).with_name("released") / name for name in ("0.1.0", "0b83a95", "0.2.0")]


def unpack(release, folder, name="parity.db"):
    folder.mkdir()
    (folder / name).write_bytes(gzip.decompress((release / f"{name}.gz").read_bytes()))
    return folder
