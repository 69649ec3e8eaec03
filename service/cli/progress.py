"""Progress on stderr: one line redrawn on a terminal, and a line for each result elsewhere."""

import shutil
import sys


class ProgressLine:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._terminal = sys.stderr.isatty()
        self._shown = ""
        self._said = ""

    def status(self, text: str) -> None:
        """Something that the next call replaces."""
        if self._terminal and not self._quiet and text != self._shown:
            self._shown = text
            self._write(f"\r\x1b[K{_printable(text)[: shutil.get_terminal_size().columns - 1]}")

    def say(self, text: str) -> None:
        """Something that stays. It is not repeated."""
        if not self._quiet and text != self._said:
            self._said = text
            self.clear()
            self._write(f"{_printable(text)}\n")

    def clear(self) -> None:
        if self._shown:
            self._shown = ""
            self._write("\r\x1b[K")

    def _write(self, text: str) -> None:
        print(text, end="", file=sys.stderr, flush=True)


def activity(side: str | None, stage: str, probe: str | None) -> str:
    return " ".join(filter(None, (side, stage, probe and f"(probe {probe})")))


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
