"""Checks on the environment, each with its finding."""

import os

from parity.errors import unknown_name

from .forges.settings import ForgeSettings
from .settings import Settings

# Read by the command line and by the engine.
_OTHER_VARIABLES = ("PARITY_SERVER", "PARITY_TOKEN", "PARITY_CACHE_DIR")


def stray_variables() -> list[str]:
    """A message for each `PARITY_*` variable that looks like a misspelt setting."""
    fields = [*Settings.model_fields, *ForgeSettings.model_fields]
    known = {f"PARITY_{name.upper()}" for name in fields}.union(_OTHER_VARIABLES)
    return [
        unknown_name("setting", name, known).partition(" Known: ")[0] + " It has no effect."
        for name in sorted(os.environ)
        if name.startswith("PARITY_") and name not in known
    ]
