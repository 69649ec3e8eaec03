"""A log as numbered lines, with those that look like errors picked out."""

import re
from dataclasses import dataclass

_TERMINAL_CODES = re.compile(r"\x1b\[[0-9;?]*[ -/]*[@-~]|[\x00-\x08\x0b-\x1f\x7f]")
_TROUBLE = re.compile(r"Traceback \(|Error\b|Exception\b|\bERROR\b|Fatal |Segmentation fault")


@dataclass(frozen=True)
class Line:
    number: int
    text: str
    trouble: bool


def last_lines(log: str, most: int) -> list[Line]:
    lines = log.rstrip("\n").split("\n") if log.strip() else []
    start = max(0, len(lines) - most)
    # A progress bar redraws its line with carriage returns. Keep only the last version.
    texts = (_TERMINAL_CODES.sub("", x.rstrip("\r").rpartition("\r")[2]) for x in lines[start:])
    return [Line(n, text, bool(_TROUBLE.search(text))) for n, text in enumerate(texts, start + 1)]
