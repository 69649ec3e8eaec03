"""Where a finished report goes: the terminal, and the files that were asked for."""

import os
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from ..errors import SetupError
from .status import ExitStatus

if TYPE_CHECKING:
    from parity.report.schema import Report

Html = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Write the report as one self-contained page.")
]
Junit = Annotated[Path | None, typer.Option(metavar="FILE", help="Write JUnit XML.")]
Markdown = Annotated[Path | None, typer.Option(metavar="FILE", help="Write a Markdown summary.")]


@dataclass(frozen=True, kw_only=True)
class Outputs:
    as_json: bool
    html: Path | None
    junit: Path | None
    markdown: Path | None

    @property
    def files(self) -> list[Path]:
        return [path for path in (self.html, self.junit, self.markdown) if path]

    def check(self) -> None:
        """Call this before the job, so that a mistyped path does not lose its result."""
        for path in self.files:
            try:
                path.parent.mkdir(parents=True, exist_ok=True)
                usable = not path.is_dir() and os.access(
                    path if path.exists() else path.parent, os.W_OK
                )
            except OSError:
                usable = False
            if not usable:
                raise SetupError(f"Cannot write to {path}. Name a file in a writable folder.")

    def deliver(self, report: "Report", url: str | None = None) -> NoReturn:
        """Show and write the report, and exit with its status. `url` is the job's page, if any."""
        from .ci import write_ci_outputs

        if self.as_json:
            sys.stdout.buffer.write(report.model_dump_json(indent=2).encode() + b"\n")
        else:
            from parity.report.terminal import print_report

            print_report(report)
        sys.stdout.flush()
        if self.html:
            from ..dashboard.export import standalone_page

            self.html.write_text(standalone_page(report), encoding="utf-8")
        write_ci_outputs(report, junit=self.junit, markdown=self.markdown, url=url)
        raise typer.Exit(ExitStatus.of(report.verdict))
