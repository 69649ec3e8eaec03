"""For `parity run` and `parity submit` inside a CI job."""

from pathlib import Path

from parity.errors import Refusal
from parity.report.schema import Report

from ..jobs.records import Tags


def ci_tags() -> Tags:
    """What the CI system's variables say of the code under test."""
    return Tags()


def write_ci_outputs(
    report: Report, *, junit: Path | None, markdown: Path | None, url: str | None
) -> None:
    """Called for every report, so that it can also write the step summary."""
    if junit or markdown:
        raise Refusal("This build cannot write JUnit or Markdown.")
