"""Reads a CI system's variables and writes its report files, for `parity run` and `submit`."""

import json
import os
import re
import sys
from collections.abc import Mapping
from pathlib import Path

from parity.report.junit import render_junit
from parity.report.markdown import render_markdown
from parity.report.schema import Report

from ..store.records import Tags


def ci_tags(variables: Mapping[str, str] = os.environ) -> Tags:
    """The repository, commit, branch and pull request, from the CI system's variables."""
    if variables.get("GITHUB_REPOSITORY"):  # Gitea's runner sets the same variables.
        pull = re.match(r"refs/pull/(\d+)/", variables.get("GITHUB_REF", ""))
        return _tags(
            variables["GITHUB_REPOSITORY"],
            _pull_request_head(variables) or variables.get("GITHUB_SHA"),
            variables.get("GITHUB_HEAD_REF") or variables.get("GITHUB_REF_NAME"),
            pull[1] if pull else "",
        )
    if variables.get("CI_PROJECT_PATH"):
        return _tags(
            variables["CI_PROJECT_PATH"],
            variables.get("CI_MERGE_REQUEST_SOURCE_BRANCH_SHA") or variables.get("CI_COMMIT_SHA"),
            variables.get("CI_MERGE_REQUEST_SOURCE_BRANCH_NAME")
            or variables.get("CI_COMMIT_REF_NAME"),
            variables.get("CI_MERGE_REQUEST_IID", ""),
        )
    return Tags()


def write_ci_outputs(
    report: Report, *, junit: Path | None, markdown: Path | None, url: str | None
) -> None:
    """Write the requested files and, on GitHub Actions, always the step summary."""
    tags = ci_tags().model_dump(exclude_none=True)
    if junit:
        junit.write_text(render_junit(report, url, tags), encoding="utf-8")
    if markdown:
        markdown.write_text(render_markdown(report, url, tags), encoding="utf-8")
    summary = os.environ.get("GITHUB_STEP_SUMMARY")
    if summary and Path(summary) != markdown:
        try:
            with Path(summary).open("a", encoding="utf-8") as file:
                file.write(f"\n{render_markdown(report, url, tags)}")
        except OSError as error:  # The user did not ask for this file, so only warn.
            print(f"warning: Cannot write GITHUB_STEP_SUMMARY: {error}", file=sys.stderr)


def _tags(repository: str, commit: str | None, branch: str | None, pull_request: str) -> Tags:
    return Tags(
        repository=repository[:300],
        commit=commit[:100] if commit else None,
        branch=branch[:300] if branch else None,
        pull_request=int(pull_request) if re.fullmatch("[0-9]{1,15}", pull_request) else None,
    )


def _pull_request_head(variables: Mapping[str, str]) -> str | None:
    """For a pull request, GITHUB_SHA is a merge commit that is on no branch."""
    if not variables.get("GITHUB_REF", "").startswith("refs/pull/"):
        return None
    try:
        event = json.loads(Path(variables["GITHUB_EVENT_PATH"]).read_bytes())
        return str(event["pull_request"]["head"]["sha"])
    except (OSError, ValueError, LookupError, TypeError):
        return None
