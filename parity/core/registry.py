"""Named parts of the engine, found without a central list."""

import pkgutil
from collections.abc import Iterator, Mapping
from functools import cached_property
from importlib import import_module
from importlib.metadata import entry_points
from typing import Any, TypeVar

from parity.core.descriptors import Cause, Check, Family, Implementation, Probe
from parity.core.errors import SpecError, describe, unknown_name
from parity.core.settings import canonical

Entry = TypeVar("Entry", bound=Family | Implementation | Check | Probe | Cause)


def load(target: str) -> Any:
    """The object at `package.module:name`, which is how entries import without torch."""
    return pkgutil.resolve_name(target)


class Registry(Mapping[str, Entry]):
    """The `ENTRIES` of `package` and of its sub-packages, then those of the entry-point group of
    the same name. An entry point gives one entry or a list of them."""

    def __init__(self, kind: str, package: str) -> None:
        self.kind, self.package = kind, package
        self._broken: dict[str, str] = {}

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        home = import_module(self.package)
        found: list[Entry] = list(getattr(home, "ENTRIES", ()))
        for module in pkgutil.iter_modules(home.__path__, f"{self.package}."):
            if module.ispkg:
                found += getattr(import_module(module.name), "ENTRIES", ())
        entries = {entry.name: entry for entry in found}
        for point in entry_points(group=self.package):
            try:
                loaded = point.load()
                for entry in loaded if isinstance(loaded, list | tuple) else [loaded]:
                    entries.setdefault(canonical(entry.name), entry)
            except Exception as error:
                # One broken plug-in must not stop the jobs that do not use it.
                self._broken[point.name] = f"{point.value}: {describe(error)}"
        return entries

    def find(self, name: str, field: str) -> Entry:
        """The entry called `name`, or a `SpecError` at `field`."""
        if (entry := self._entries.get(canonical(name))) is not None:
            return entry
        failures = "".join(
            f" The plug-in {plugin!r} failed to load ({reason})."
            for plugin, reason in self._broken.items()
        )
        raise SpecError.at(field, unknown_name(self.kind, name, self._entries) + failures)

    def __getitem__(self, name: str) -> Entry:
        return self._entries[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)


# These packages' names are public, since they also name the entry-point groups.
MODELS = Registry[Family]("model", "parity.models")
CANDIDATES = Registry[Implementation]("implementation", "parity.candidates")
CHECKS = Registry[Check]("check", "parity.checks")
PROBES = Registry[Probe]("probe", "parity.probes")
CAUSES = Registry[Cause]("cause", "parity.diagnosis.causes")
