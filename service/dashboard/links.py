"""Links to a case or a tensor: a page of the service, or an anchor in the exported file."""

from collections.abc import Container
from dataclasses import dataclass


@dataclass(frozen=True)
class ServedLinks:
    #: The path of the job's page.
    job: str

    def case(self, index: int) -> str | None:
        return f"{self.job}/cases/{index}"

    def tensor(self, index: int, number: int) -> str | None:
        return f"{self.job}/cases/{index}?tensor={number}#tensor"


@dataclass(frozen=True)
class FileLinks:
    """A link is None if the file leaves its target out."""

    cases: Container[int]
    tensors: Container[tuple[int, int]]

    def case(self, index: int) -> str | None:
        return f"#case-{index}" if index in self.cases else None

    def tensor(self, index: int, number: int) -> str | None:
        return f"#tensor-{index}-{number}" if (index, number) in self.tensors else None
