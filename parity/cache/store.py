"""A folder of bundles by key, of bounded size. What cannot be read or written is only a miss."""

import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from parity.core.cache_folder import cache_folder
from parity.core.errors import Refusal, SpecError
from parity.runners.recorded.bundle import read_bundle, write_bundle

# Each write lists the folder, at about 5 microseconds a file.
_MOST_FILES = 2000
# One entry is held in memory, and must not push out all the others.
_ENTRIES_AT_LEAST = 8


@dataclass
class Store:
    folder: Path
    #: Bytes, for all entries together.
    limit: int
    _unwritten: dict[str, Mapping[str, Any]] = field(default_factory=dict)

    @classmethod
    def of_size(cls, limit: int) -> "Store | None":
        folder = cache_folder("references") if limit else None
        return cls(folder, limit) if folder else None

    @property
    def largest_entry(self) -> int:
        return self.limit // _ENTRIES_AT_LEAST

    def read(self, key: str) -> dict[str, Any]:
        self.flush()
        with suppress(OSError, SpecError):
            os.utime(path := self.folder / key)
            content = read_bundle(str(path))
            if content.pop("key", None) == key:
                return content
        return {}

    def write(self, key: str, content: Mapping[str, Any]) -> None:
        """Takes effect at the next read or `flush`, so that a report need not wait for it."""
        self._unwritten[key] = content

    def flush(self) -> None:
        while self._unwritten:
            key, content = self._unwritten.popitem()
            with suppress(OSError, Refusal):
                write_bundle(self.folder / key, {**content, "key": key})
                self._evict()

    def _evict(self) -> None:
        """Remove what was used longest ago. Other jobs may be doing the same."""
        files = []
        for entry in os.scandir(self.folder):
            with suppress(OSError):
                files.append((entry.stat().st_mtime_ns, entry.stat().st_size, Path(entry)))
        total = 0
        for count, (_, size, path) in enumerate(sorted(files, reverse=True)):
            total += size
            if total > self.limit or count >= _MOST_FILES:
                path.unlink(missing_ok=True)
