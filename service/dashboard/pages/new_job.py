"""Submitting a job: from a form that is built from the model's schema, or as pasted YAML."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query, Request, Response
from pydantic import Field
from starlette.datastructures import MultiDict

from parity.core.errors import Problem, SpecError, unknown_name
from parity.spec.loading import checked_specs
from parity.spec.reader import read_documents

from ...access.scopes import Scope
from ...access.tokens import Caller
from ...catalog import ModelEntry, describe_models
from ...context import Service
from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.attachments import Files, checked_names, get_files, store_files
from ...jobs.submission import Outlook, Submission, check_specs, submit
from ...web.guard import CurrentService, Reader, Submitter, check_may_attach
from ...web.multipart import File
from ..examples import EXAMPLES
from ..responses import (
    FILES,
    PageQuery,
    PostedForm,
    form_key,
    page,
    page_router,
    public_address,
    redirect,
)
from ..templating import as_yaml
from ..views import form

router = page_router()


class NewQuery(PageQuery):
    model: str | None = None
    yaml: bool = False
    example: Literal["pass", "fail"] | None = None
    #: Start from this job's spec. With `smallest`, use the shrunk spec of the case with that index.
    job: str | None = None
    smallest: int | None = Field(default=None, ge=0)


@dataclass(frozen=True)
class Draft:
    """A posted form. `model` is None for pasted YAML."""

    posted: MultiDict
    model: ModelEntry | None
    sections: list[form.Section]
    body: str | Mapping[str, Any]
    #: None if there are problems.
    submission: Submission | None
    problems: list[Problem]
    outlook: Outlook
    #: Attached to pasted YAML.
    files: Files


class Checked(NamedTuple):
    submission: Submission | None
    problems: list[Problem]
    outlook: Outlook


@cache
def _models() -> dict[str, ModelEntry]:
    return {model.name: model for model in describe_models()}


def _problems(
    service: Service, body: str | Mapping[str, Any], files: Files | None = None
) -> Checked:
    try:
        specs, cases = checked_specs(read_documents(body) if isinstance(body, str) else [body])
        submission = Submission(specs=specs, cases=cases, files=files or {})
        return Checked(submission, [], check_specs(service, submission))
    except SpecError as error:
        return Checked(None, list(error.problems), Outlook())


def _attached(service: Service, caller: Caller, posted: MultiDict) -> Files:
    """New files are stored at once, and the form then carries their ids: a browser forgets the
    chosen files when the form comes back with an error."""
    kept = dict(each.rpartition(" ")[::2] for each in posted.getlist("attached"))
    new = [(each.name, each.content) for each in posted.getlist(FILES) if isinstance(each, File)]
    if kept or new:
        check_may_attach(service, caller)
    files = {**kept, **store_files(service, new)}
    return dict(zip(checked_names(files), files.values(), strict=True))


def _yaml_draft(service: Service, caller: Caller, posted: MultiDict) -> Draft:
    text = posted.get("spec", "").replace("\r\n", "\n")
    try:
        files = _attached(service, caller, posted)
    except (ApiError, SpecError) as error:
        problem = Problem("", getattr(error, "detail", str(error)))
        return Draft(posted, None, [], text, None, [problem], Outlook(), {})
    return Draft(posted, None, [], text, *_problems(service, text, files), files)


def _draft(service: Service, caller: Caller, posted: MultiDict) -> Draft:
    if (name := posted.get("model")) is None:
        return _yaml_draft(service, caller, posted)
    if (model := _models().get(name)) is None:
        raise ApiError(404, "no-such-model", unknown_name("model", name, _models()))
    sections = form.sections(model, posted.get("reference.name"), posted.get("candidate.name"))
    fields = [each for section in sections for each in section.fields]
    names, values = [each.name for each in fields], {key: posted.getlist(key) for key in posted}
    body, problems = form.read_spec(model, fields, values)
    submission, _, outlook = checked = _problems(service, body)
    problems += checked.problems
    # A check stops at its first problems. Without the fields that have them, it finds the next.
    while checked.problems:
        wrong = set(form.place_problems(checked.problems, names))
        if wrong & values.keys():
            problems += checked.problems
        else:  # A default in the place of a wrong value clashes with the fields beside it.
            blocks = tuple(name.partition(".")[0] + "." for name in wrong)
            wrong = {name for name in names if name.startswith(blocks)}
        if not wrong & values.keys():
            break
        values = {key: texts for key, texts in values.items() if key not in wrong}
        checked = _problems(service, form.read_spec(model, fields, values)[0])
    return Draft(
        posted, model, sections, body, submission, list(dict.fromkeys(problems)), outlook, {}
    )


def _show(
    request: Request, caller: Caller, draft: Draft, problems: list[Problem], status: int = 200
) -> Response:
    names = [each.name for section in draft.sections for each in section.fields]
    return page(
        request,
        caller,
        "new_job.html",
        status,
        draft=draft,
        examples=EXAMPLES,
        models=_models().values(),
        errors=form.place_problems(problems, names),
        refused=status != 200,
        posted=request.method == "POST",
        may_attach=request.app.state.service.settings.run_uploads
        and caller.scope.allows(Scope.CODE),
        command=form.curl(
            public_address(request), draft.body, draft.files, token=bool(caller.name)
        ),
    )


@router.get("/new")
def new_job_page(
    request: Request, service: CurrentService, caller: Reader, query: Annotated[NewQuery, Query()]
) -> Response:
    files: Files = {}
    if query.job is not None:
        start = {"spec": as_yaml(_earlier_spec(service, query.job, query.smallest))}
        with service.database.read() as connection:
            files = get_files(connection, stored.find_job(connection, query.job).id)
    elif query.example:
        start = {"spec": next(each.text for each in EXAMPLES if each.verdict == query.example)}
    else:
        start = {} if query.yaml else {"model": query.model or next(iter(_models()))}
    posted = MultiDict(
        [*start.items(), *(("attached", f"{name} {id}") for name, id in files.items())]
    )
    return _show(request, caller, _draft(service, caller, posted), [])


def _earlier_spec(service: Service, key: str, smallest: int | None) -> object:
    with service.database.read() as connection:
        job = stored.find_job(connection, key)
        if smallest is None:
            if specs := stored.get_specs(connection, job.id):
                return specs if specs[1:] else specs[0]
        else:
            case = stored.get_case(connection, job.id, smallest)
            if case and case.diagnosis and case.diagnosis.smallest:
                # Under the job's own name, it would join that history as if the spec had changed.
                return case.diagnosis.smallest.spec | {"name": f"{job.name[:150]}, smallest case"}
    raise ApiError(404, "no-such-spec", f"Job #{job.number} has no such spec to start from.")


def _unread(draft: Draft) -> str:
    """As comments, what was typed into fields and is no YAML."""
    assert draft.model is not None
    fields = [each for section in draft.sections for each in section.fields]
    values = {key: draft.posted.getlist(key) for key in draft.posted}
    names = dict.fromkeys(each.field for each in form.read_spec(draft.model, fields, values)[1])
    return "".join(f"# {name}: {' '.join(draft.posted[name].splitlines())}\n" for name in names)


@router.get("/new/check")
def checked_page(request: Request) -> Response:
    """A browser that comes back to a checked form asks for its address."""
    return redirect(request, "/new?yaml=1")


@router.post("/new/check")
def check(
    request: Request, service: CurrentService, caller: Reader, posted: PostedForm
) -> Response:
    """The form again, with its errors and its command; on request, as YAML. Nothing runs."""
    draft = _draft(service, caller, posted)
    if "as-yaml" in posted and draft.model:
        draft = _draft(service, caller, MultiDict(spec=as_yaml(draft.body) + _unread(draft)))
    return _show(request, caller, draft, draft.problems)


@router.post("/new")
def run(
    request: Request, service: CurrentService, caller: Submitter, posted: PostedForm
) -> Response:
    draft = _draft(service, caller, posted)
    if draft.problems or draft.submission is None:
        return _show(request, caller, draft, draft.problems, 422)
    try:
        key = form_key(posted, draft.submission.fingerprint)
        job = submit(service, replace(draft.submission, submitter=caller.name, idempotency_key=key))
    except SpecError as error:
        return _show(request, caller, draft, list(error.problems), 422)
    except ApiError as error:  # Shown in the form, so that what was typed is not lost.
        return _show(request, caller, draft, [Problem("", error.detail)], error.status)
    return redirect(request, f"/jobs/{job.id}")
