"""Collects `parity*.yaml` files as tests, one for each case.

pytest imports this module at every start, so it imports nothing of ours until it meets such a file.
"""

from collections.abc import Iterator
from fnmatch import fnmatch
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from parity.report.schema import Report
    from parity.spec.cases import Case


def pytest_collect_file(file_path: Path, parent: pytest.Collector) -> "SpecFile | None":
    if any(fnmatch(file_path.name, f"parity*.{suffix}") for suffix in ("yaml", "yml")):
        return SpecFile.from_parent(parent, path=file_path)
    return None


class SpecFile(pytest.File):
    def collect(self) -> Iterator["CaseItem"]:
        from parity.core.errors import SpecError
        from parity.spec.cases import expand
        from parity.spec.loading import load_specs

        try:
            self.specs = load_specs(self.path)
        except SpecError as error:
            raise self.CollectError(f"{self.path.name} is not a valid spec:\n{error}") from None
        self._group = cache(self._run_group)
        for case in expand(self.specs):
            yield CaseItem.from_parent(self, name=case.name, case=case)

    def report_on(self, case: "Case") -> "Report":
        from parity.report.assembly import assemble

        job = self._group(case.group)
        own = [each for each in job.cases if each.index == case.index]
        return assemble(job.spec, own, job.environment, own[0].seconds)

    def _run_group(self, group: int) -> "Report":
        """The selected cases that share a reference run together, so that it runs once."""
        from parity.engine import run_specs

        items = [i for i in self.session.items if isinstance(i, CaseItem) and i.parent is self]
        return run_specs(self.specs, only={i.case.index for i in items if i.case.group == group})


class CaseItem(pytest.Item):
    def __init__(self, *, case: "Case", **arguments: Any) -> None:
        super().__init__(**arguments)
        self.case = case

    def runtest(self) -> None:
        from parity.core.errors import SpecError

        assert isinstance(self.parent, SpecFile)
        try:
            report = self.parent.report_on(self.case)
        except SpecError as error:
            raise pytest.fail.Exception(str(error), pytrace=False) from None
        if report.verdict != "pass":
            pytest.fail(str(report), pytrace=False)

    def reportinfo(self) -> tuple[Path, None, str]:
        return self.path, None, self.name
