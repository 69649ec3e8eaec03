"""Where inductor keeps what it has compiled."""

import os
from pathlib import Path

from parity.core.cache_folder import cache_folder
from parity.sides.torch.internals import inductor_default_cache

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def use_persistent_cache() -> None:
    """Unless the user has chosen a folder, use one that outlives the job and a reboot."""
    # Importing torch's compiler writes its default, a temporary folder, into the variable.
    chosen = os.environ.get(_VARIABLE)
    if chosen and Path(chosen).name != Path(inductor_default_cache()).name:
        return
    if folder := cache_folder("inductor"):  # Without one, torch's own folder still works.
        os.environ[_VARIABLE] = str(folder)
