"""What a job asks of a worker, and whether a worker's offer meets it."""

from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated

from packaging.requirements import InvalidRequirement, Requirement
from packaging.utils import canonicalize_name
from packaging.version import InvalidVersion
from pydantic import AfterValidator, Field

from parity.core.errors import SpecError, shown
from parity.report.figures import size
from parity.spec.cases import Case

from ..hosts import is_listed
from ..store.records import Offer, Record

# Estimates are rough anyway. Rounding keeps the distinct needs few, and routing scans each one.
_MEMORY_STEP = 2**28


def _requirement(text: str) -> str:
    try:
        Requirement(text)
    except InvalidRequirement:
        raise ValueError(f"Got {shown(text)}. Write it as pip would: torch>=2.13.") from None
    return text


Label = Annotated[str, Field(min_length=1, max_length=100)]
VersionRange = Annotated[str, Field(max_length=100), AfterValidator(_requirement)]


class Access(Record):
    """What a worker must allow the job."""

    #: Absolute paths, each of which must lie in one of its folders.
    paths: list[str] = []
    #: Its first folder, from which relative paths start. Empty if any will do.
    start: str | None = None
    hosts: list[str] = []
    uploads: bool = False
    commits: bool = False

    def forbidden(self, offer: Offer) -> list[str]:
        other_start = self.start is not None and not any(
            self.start in ("", f) for f in offer.folders[:1]
        )
        return [
            *(
                f"an allowed folder with {path}"
                for path in self.paths
                if not offers_path(offer, path)
            ),
            *([f"{self.start or 'a folder'} as its first allowed folder"] * other_start),
            *(
                f"the allowed host {host}"
                for host in self.hosts
                if not is_listed(host, offer.hosts)
            ),
            *(["--run-uploads"] * (self.uploads and not offer.uploads)),
            *(["a sandbox"] * (self.commits and not offer.commits)),
        ]


def offers_path(offer: Offer, path: str | Path) -> bool:
    return any(Path(path).is_relative_to(folder) for folder in offer.folders)


class Needs(Access):
    labels: list[Label] = []
    versions: list[VersionRange] = []
    devices: list[str] = []
    memory: int = 0

    def with_cases(self, cases: Sequence[Case]) -> "Needs":
        devices = sorted({device for case in cases for device in case.devices} - {"auto"})
        memory = max(case.estimated_bytes for case in cases) // _MEMORY_STEP * _MEMORY_STEP
        return self.model_copy(update={"devices": devices, "memory": memory})

    def absent_devices(self, offer: Offer) -> list[str]:
        present = {"cpu", *offer.devices, *(name.partition(":")[0] for name in offer.devices)}
        return [device for device in self.devices if device not in present]

    def fits(self, offer: Offer) -> bool:
        """Whether the host has enough memory. An accelerator's is unknown, so it passes."""
        on_host = "cpu" in self.devices or set(offer.devices) <= {"cpu"}
        return not on_host or self.memory <= offer.memory

    def unmet(self, offer: Offer) -> list[str]:
        return [
            *(f"the device {device}" for device in self.absent_devices(offer)),
            *(f"the label {label}" for label in self.labels if label not in offer.labels),
            *(wanted for wanted in self.versions if not _installed(wanted, offer)),
            *self.forbidden(offer),
            *([] if self.fits(offer) else [f"{size(self.memory)} of memory for a job"]),
        ]

    def why_blocked(self, offers: Iterable[Offer]) -> str | None:
        """Why none of `offers` will do, or None if one will."""
        nearest = min((self.unmet(offer) for offer in offers), key=len, default=None)
        if nearest is None:
            return "No worker is live. Start one with `parity worker`."
        if nearest:
            return f"No live worker can take it: the closest lacks {' and '.join(nearest)}."
        return None


def check_memory(cases: Sequence[Case], limit: int, origin: str) -> None:
    largest = max(cases, key=lambda case: case.estimated_bytes)
    if largest.estimated_bytes > limit:
        raise SpecError.at(
            "inputs",
            f"{largest.name} needs an estimated {size(largest.estimated_bytes)} of memory; the "
            f"limit is {size(limit)} ({origin}). Make the inputs or the config smaller.",
        )


def _installed(text: str, offer: Offer) -> bool:
    wanted = Requirement(text)
    versions = {canonicalize_name(name): version for name, version in offer.versions.items()}
    version = versions.get(canonicalize_name(wanted.name))
    try:
        return version is not None and wanted.specifier.contains(version, prereleases=True)
    except InvalidVersion:
        return False
