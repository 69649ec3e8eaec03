"""`parity submit`."""

import json
import os
from contextlib import closing
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from parity.core.errors import Refusal

from ..errors import SetupError
from .options import AsJson, JobFile, Quiet, RequiredLabels, Solutions
from .outputs import Html, Junit, Markdown, Outputs
from .run import read_specs

if TYPE_CHECKING:
    from ..client import Client
    from .progress import ProgressLine

Tag = Annotated[str | None, typer.Option(help="A tag for the job. In CI it is detected.")]


def submit(
    spec: JobFile,
    solutions: Solutions = None,
    server: Annotated[
        str, typer.Option(metavar="URL", envvar="PARITY_SERVER", help="PARITY_TOKEN is sent to it.")
    ] = "http://127.0.0.1:8000",
    wait: Annotated[
        bool, typer.Option(help="Wait for the report, or only print the job's id.")
    ] = True,
    as_json: AsJson = False,
    html: Html = None,
    junit: Junit = None,
    markdown: Markdown = None,
    label: RequiredLabels = None,
    requires: Annotated[
        list[str] | None, typer.Option(metavar="RANGE", help="Worker version: 'torch>=2.13'.")
    ] = None,
    repository: Tag = None,
    commit: Tag = None,
    branch: Tag = None,
    callback: Annotated[
        str | None, typer.Option(metavar="URL", help="Have the server post the outcome here.")
    ] = None,
    idempotency_key: Annotated[
        str | None, typer.Option(metavar="KEY", help="Submitting again with it makes no new job.")
    ] = None,
    patience: Annotated[
        float, typer.Option(metavar="SECONDS", min=0, help="How long an outage may last.")
    ] = 60,
    attach: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="A file that the code reads, such as a .cu source."),
    ] = None,
    quiet: Quiet = False,
) -> None:
    """Run a spec on a server, with its own Python files."""
    specs, folder = read_specs(spec, solutions)
    outputs = Outputs(as_json=as_json, html=html, junit=junit, markdown=markdown)
    if outputs.files and not wait:
        raise SetupError("There is no report to write with --no-wait. Leave that out.")
    outputs.check()

    from parity.report.schema import Report

    from ..client import Client
    from .ci import ci_tags
    from .progress import ProgressLine
    from .sending import send_parents, send_specs

    progress = ProgressLine(quiet)
    client = Client(server, os.environ.get("PARITY_TOKEN"), patience, progress.say)
    options = {"repository": repository, "commit": commit, "branch": branch, "callback": callback}
    query = ci_tags().model_dump(exclude_none=True) | {k: v for k, v in options.items() if v}
    query |= {"label": label or [], "requires": requires or []}
    tagged = query.get("commit")
    if tagged and not send_parents(client, folder, query.get("repository"), tagged):
        progress.say(f"The parents of {tagged} could not be sent, so history cannot place it.")
    job = send_specs(
        client, specs, folder, attach or [], query, idempotency_key or os.urandom(16).hex()
    )
    url = f"{client.url}/jobs/{job['id']}"
    progress.say(f"Submitted {url}")
    if not wait:
        print(json.dumps(job, indent=2) if as_json else job["id"])
        return
    with closing(progress):
        job = _follow(client, job, progress)
    if job["state"] != "done":
        raise Refusal(f"The job has no report. {job['summary']}")
    outputs.deliver(Report.model_validate(job["report"]), url)


def _follow(client: "Client", job: dict[str, Any], progress: "ProgressLine") -> dict[str, Any]:
    from parity.report.progress import Stage

    while job["state"] in ("queued", "running"):
        now, done = job["progress"] or {}, f"[{job['cases_done']}/{job['cases_total']}]"
        if now.get("blocked"):
            progress.say(now["blocked"])
        elif running := now.get("running"):
            known = {k: v for k, v in running[0].items() if k in Stage.__dataclass_fields__}
            progress.stage(Stage(**known), f"{done} ")
            if job["cases_done"] and not progress.is_terminal:
                progress.say(f"{done} cases done")
        else:
            progress.status(f"{done} queued, behind {now.get('position') or 0}")
        job = client.job(job["id"], wait=1 if progress.is_terminal else 5)
    return job
