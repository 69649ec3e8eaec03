"""The job view as one file."""

from parity.errors import Refusal
from parity.report.schema import Report


def standalone_page(report: Report) -> str:
    raise Refusal("This build cannot write HTML.")
