"""Reads a report that a command is given."""

import json
from pathlib import Path
from typing import TYPE_CHECKING

from parity.core.errors import SpecError

if TYPE_CHECKING:
    from parity.report.schema import Report


def read_report(source: Path) -> "Report | None":
    """The report in a JSON file of a report or a job, or None. No size limit applies here."""
    from pydantic import ValidationError

    from parity.report.schema import Report

    try:
        document = json.loads(source.read_bytes()) if source.is_file() else None
    except (OSError, ValueError, RecursionError):
        return None
    document = document.get("report", document) if isinstance(document, dict) else None
    if not (isinstance(document, dict) and "verdict" in document):
        return None
    try:
        return Report.model_validate(document)
    except ValidationError:
        raise SpecError.at("", f"{source} is not a whole report. Write it again.") from None
