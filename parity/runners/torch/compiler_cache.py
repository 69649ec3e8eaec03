"""Where inductor keeps what it has compiled."""

import os
from pathlib import Path

from parity.core.cache_folder import cache_folder

_VARIABLE = "TORCHINDUCTOR_CACHE_DIR"


def use_persistent_cache() -> None:
    """Unless the user has chosen a folder, use one that outlives the job and a reboot."""
    from torch._inductor.runtime.cache_dir_utils import default_cache_dir

    # Importing torch's compiler writes its default, a temporary folder, into the variable.
    chosen = os.environ.get(_VARIABLE)
    if chosen and Path(chosen).name != Path(default_cache_dir()).name:
        return
    if folder := cache_folder("inductor"):  # Without one, torch's own folder still works.
        os.environ[_VARIABLE] = str(folder)
