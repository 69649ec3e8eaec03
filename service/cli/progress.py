"""Progress on stderr: a line for each result and, on a terminal, one that is redrawn."""

import sys

from rich.console import Console
from rich.live import Live
from rich.text import Text

from parity.report.progress import PlainLines, Stage
from parity.report.schema import CaseReport

from ..isolation.supervisor import Update


class ProgressLine:
    def __init__(self, quiet: bool) -> None:
        # Explicit, or FORCE_COLOR would make Rich redraw the line in a CI log.
        self.is_terminal = sys.stderr.isatty()
        self._console = Console(stderr=True, force_terminal=self.is_terminal, quiet=quiet)
        self._live = Live(console=self._console, auto_refresh=False, transient=True)
        self._last_said, self._lines = "", PlainLines(self.say)

    def show(self, update: Update, done: int, total: int) -> None:
        """Show an update from a local job. What the job prints is passed on even if quiet."""
        if isinstance(update, bytes) and update:
            self.close()
            sys.stderr.buffer.write(update)
            sys.stderr.buffer.flush()
        elif isinstance(update, Stage):
            self.stage(update, f"[{done + 1}/{total}] ")
        elif isinstance(update, CaseReport) and (total > 1 or not self.is_terminal):
            self.say(f"[{done}/{total}] {update.verdict:<5} {update.name}")
        elif not self._live.is_started and not done:
            self.status("Starting the engine")

    def stage(self, stage: Stage, prefix: str) -> None:
        self._lines.show(stage, prefix, activity=not self.is_terminal)
        self.status(f"{prefix}{stage}")

    def status(self, text: str) -> None:
        """Replace the redrawn line."""
        if self.is_terminal:
            self._live.start()
            self._live.update(Text(_printable(text), no_wrap=True, overflow="crop"), refresh=True)

    def say(self, text: str) -> None:
        """Print a line that stays, unless it repeats the one before."""
        if text != self._last_said:
            self._last_said = text
            self._console.out(_printable(text), highlight=False)

    def close(self) -> None:
        """Remove the redrawn line. A later `status` brings it back."""
        self._live.stop()


def _printable(text: str) -> str:
    return "".join(character if character.isprintable() else " " for character in text)
