"""Progress on stderr: one line redrawn on a terminal, and a line for each result elsewhere."""

import shutil
import sys
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ..isolation.supervisor import Update


class ProgressLine:
    def __init__(self, quiet: bool) -> None:
        self._quiet = quiet
        self._terminal = sys.stderr.isatty()
        self._shown = ""
        self._said = ""

    def show(self, update: "Update", done: int, total: int) -> None:
        """An update from a job on this machine. What the job prints is passed on even if quiet."""
        from parity.report.progress import Stage
        from parity.report.schema import CaseReport

        if isinstance(update, bytes) and update:
            self.clear()
            sys.stderr.buffer.write(update)
            sys.stderr.buffer.flush()
        elif isinstance(update, Stage):
            doing = activity(update.side, update.stage, update.probe)
            self.status(f"[{done + 1}/{total}] {doing}")
        elif isinstance(update, CaseReport) and (total > 1 or not self._terminal):
            self.say(f"[{done}/{total}] {update.verdict:<5} {update.name}")
        elif not self._shown and not done:
            self.status("Starting the engine")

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
