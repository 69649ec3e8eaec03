"""Where things that outlive a job are kept."""

import os
from pathlib import Path


def cache_folder(name: str) -> Path | None:
    """Made if it is absent. None where there is no home to write to."""
    try:
        chosen = os.environ.get("PARITY_CACHE_DIR")
        home = chosen or Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "parity")
        folder = Path(home, name).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder
