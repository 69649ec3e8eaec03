"""Bounds the work of checking a job, in which a matrix multiplies what the spec's size allows."""

from pydantic_core import to_json

from parity.core.errors import SpecError

# About a second of checking. 5,000 small cases take a quarter, and each variant of a config.json
# with 21,000 class labels a seventh.
_MOST_BYTES = 12 * 2**20
# Checking one value takes as long as this many bytes of text.
_BYTES_PER_VALUE = 20


class Workload:
    def __init__(self) -> None:
        self._bytes = 0

    def add(self, data: object) -> None:
        text = to_json(data, fallback=str)
        self._bytes += len(text) + _BYTES_PER_VALUE * text.count(b",")
        if self._bytes > _MOST_BYTES:
            raise SpecError.at(
                "matrix",
                f"Its cases' settings add up to over {_MOST_BYTES // 2**20} MiB. Split the job, or "
                "shorten what differs between cases, such as a config's list of labels.",
            )
