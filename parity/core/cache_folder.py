"""Where things that outlive a job are kept."""

import os
from pathlib import Path

from platformdirs import user_cache_path


def cache_folder(name: str) -> Path | None:
    """Made if it is absent. None where there is no home to write to."""
    try:
        home = os.environ.get("PARITY_CACHE_DIR") or user_cache_path("parity")
        folder = Path(home, name).expanduser().absolute()
        folder.mkdir(parents=True, exist_ok=True)
    except (OSError, RuntimeError):
        return None
    return folder
