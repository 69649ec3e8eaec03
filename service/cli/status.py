"""Exit statuses."""

from enum import IntEnum


class ExitStatus(IntEnum):
    PASS = 0
    FAIL = 1
    USAGE = 2
    ERROR = 3

    @classmethod
    def of(cls, verdict: str) -> "ExitStatus":
        return {"pass": cls.PASS, "fail": cls.FAIL}.get(verdict, cls.ERROR)
