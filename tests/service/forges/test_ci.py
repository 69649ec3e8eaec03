"""From inside a CI job: tags, output files, and the workflows that the docs offer."""

import json
import shlex
import subprocess
from pathlib import Path
from xml.etree import ElementTree

import pytest
import yaml
from parity_service.cli import build_app
from parity_service.cli.ci import ci_tags, write_ci_outputs
from typer.main import get_command

from tests.engine.report.made_reports import case, report
from tests.programs import require
from tests.service.harness import FAILING, parity

EXAMPLES = Path(__file__).parents[3] / "examples/ci"
GITHUB = {"GITHUB_REPOSITORY": "acme/kernels", "GITHUB_SHA": "abc", "GITHUB_REF_NAME": "main"}
GITLAB = {"CI_PROJECT_PATH": "acme/kernels", "CI_COMMIT_SHA": "abc", "CI_COMMIT_REF_NAME": "main"}


def tags(variables):
    return tuple(ci_tags(variables).model_dump().values())


def test_tags_come_from_the_ci_systems_variables(tmp_path):
    assert tags({}) == (None,) * 4
    assert tags(GITHUB) == tags(GITLAB) == ("acme/kernels", "abc", "main", None)
    merge_request = {"CI_MERGE_REQUEST_IID": "7", "CI_MERGE_REQUEST_SOURCE_BRANCH_NAME": "faster"}
    assert tags(GITLAB | merge_request) == ("acme/kernels", "abc", "faster", 7)
    event = tmp_path / "event.json"
    pull = {"GITHUB_REF": "refs/pull/7/merge", "GITHUB_HEAD_REF": "faster"}
    pull["GITHUB_EVENT_PATH"] = str(event)
    assert tags(GITHUB | pull) == ("acme/kernels", "abc", "faster", 7)
    event.write_text(json.dumps({"pull_request": {"head": {"sha": "def"}}}))
    assert tags(GITHUB | pull) == ("acme/kernels", "def", "faster", 7)


def test_submit_tags_its_job_and_writes_every_output(gate, tmp_path):
    (summary := tmp_path / "step.md").write_text("An earlier step.\n")
    done = parity(
        *("submit", "-", "--wait", "--server", gate.url, "--json"),
        *("--junit", "out/junit.xml", "--markdown", "out/summary.md"),
        input=json.dumps(FAILING),
        cwd=tmp_path,
        GITHUB_STEP_SUMMARY=summary,
        **GITHUB,
    )
    assert done.returncode == 1, done.stderr
    (job,) = gate.http.get("/v1/jobs", params={"repository": "acme/kernels"}).json()["jobs"]
    assert (job["commit"], job["branch"]) == ("abc", "main")
    failure = ElementTree.parse(tmp_path / "out/junit.xml").find(".//failure")
    assert failure.get("message") == json.loads(done.stdout)["summary"]
    markdown = (tmp_path / "out/summary.md").read_text()
    assert f"commit abc · branch main · [Full report]({gate.url}/jobs/{job['id']})" in markdown
    assert summary.read_text() == f"An earlier step.\n\n{markdown}"


def test_a_step_summary_that_cannot_be_written_costs_no_verdict(tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("GITHUB_STEP_SUMMARY", str(tmp_path))
    write_ci_outputs(report(case("pass")), junit=None, markdown=None, url=None)
    assert "Cannot write GITHUB_STEP_SUMMARY" in capsys.readouterr().err


def test_actionlint_accepts_the_workflow_and_would_notice_a_slip():
    def lint(text):
        command = [require("actionlint"), "-"]
        return subprocess.run(command, input=text, capture_output=True, text=True, timeout=120)

    workflow = (EXAMPLES / "github-actions.yml").read_text()
    assert (done := lint(workflow)).returncode == 0, done.stdout
    assert lint(workflow.replace("github.ref", "github.reff")).returncode == 1


@pytest.mark.parametrize("name", ["github-actions.yml", "gitlab-ci.yml"])
def test_a_workflows_command_is_one_that_parity_takes(name):
    text = (EXAMPLES / name).read_text()
    assert yaml.safe_load(text)
    (line,) = (line for line in text.splitlines() if "parity run " in line)
    for command in ("run", "submit"):
        arguments = shlex.split(line.partition("parity run ")[2])
        context = get_command(build_app()).commands[command].make_context(command, arguments)
        assert str(context.params["junit"]) == "parity-results/junit.xml"
