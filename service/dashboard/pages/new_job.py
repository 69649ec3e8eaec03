"""Submitting a job: from a form that is built from the model's schema, or as pasted YAML."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query, Request, Response
from pydantic import Field
from starlette.datastructures import MultiDict

from parity.core.errors import Problem, SpecError, unknown_name
from parity.spec.cases import Case
from parity.spec.loading import checked_specs
from parity.spec.reader import read_documents

from ...access.scopes import Scope
from ...access.tokens import Caller
from ...catalog import ModelEntry, describe_models
from ...context import Service
from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.attachments import Files, get_files
from ...jobs.data_files import data_as_uploads, describe_files, uploads_as_files
from ...jobs.submission import Outlook, Submission, check_specs
from ...web.guard import CurrentService, Reader, Submitter
from .. import form_files
from ..examples import EXAMPLES
from ..responses import (
    PageQuery,
    PostedForm,
    page,
    page_router,
    public_address,
    redirect,
    submit_form,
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
    #: Whether those in the chooser were refused, and so are not among `files`.
    files_refused: bool = False


class Checked(NamedTuple):
    submission: Submission | None
    problems: list[Problem]
    outlook: Outlook


@cache
def _models() -> dict[str, ModelEntry]:
    return {model.name: model for model in describe_models()}


def _may_send_code(service: Service, caller: Caller) -> bool:
    return service.settings.run_uploads and caller.scope.allows(Scope.CODE)


def _problems(
    service: Service, caller: Caller, body: str | Mapping[str, Any], files: Files
) -> Checked:
    cases: Sequence[Case] = ()
    try:
        specs, cases = checked_specs(read_documents(body) if isinstance(body, str) else [body])
        form_files.check_code_is_allowed(service, caller, files, cases)
        submission = data_as_uploads(Submission(specs=specs, cases=cases, files=files))
        return Checked(submission, [], check_specs(service, submission))
    except SpecError as error:
        where = "below" if isinstance(body, str) else 'after "Edit as YAML"'
        problems = form_files.pointing_to_chooser(
            error.problems,
            cases,
            files,
            code=_may_send_code(service, caller),
            where=f'under "Attached files", {where}',
        )
        return Checked(None, problems, Outlook())


def _yaml_draft(service: Service, caller: Caller, posted: MultiDict) -> Draft:
    text = posted.get("spec", "").replace("\r\n", "\n")
    files: Files = {}
    try:
        files = form_files.listed_files(posted)
        files = form_files.with_chosen(service, caller, posted, files)
    except (ApiError, SpecError) as error:
        problems = [Problem("", getattr(error, "detail", str(error)))]
        return Draft(posted, None, [], text, None, problems, Outlook(), files, files_refused=True)
    return Draft(posted, None, [], text, *_problems(service, caller, text, files), files)


def _draft(service: Service, caller: Caller, posted: MultiDict) -> Draft:
    if (name := posted.get("model")) is None:
        return _yaml_draft(service, caller, posted)
    if (model := _models().get(name)) is None:
        raise ApiError(404, "no-such-model", unknown_name("model", name, _models()))
    sections = form.sections(model, posted.get("reference.name"), posted.get("candidate.name"))
    fields = [each for section in sections for each in section.fields]
    names, values = [each.name for each in fields], {key: posted.getlist(key) for key in posted}
    body, problems = form.read_spec(model, fields, values)
    submission, _, outlook = checked = _problems(service, caller, body, {})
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
        checked = _problems(service, caller, form.read_spec(model, fields, values)[0], {})
    return Draft(
        posted, model, sections, body, submission, list(dict.fromkeys(problems)), outlook, {}
    )


def _show(
    request: Request, caller: Caller, draft: Draft, problems: list[Problem], status: int = 200
) -> Response:
    names = [each.name for section in draft.sections for each in section.fields]
    service: Service = request.app.state.service
    with service.database.read() as connection:
        attached = describe_files(connection, draft.files)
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
        attached=attached,
        may_send_code=_may_send_code(service, caller),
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
        spec = _earlier_spec(service, query.job, query.smallest)
        with service.database.read() as connection:
            files = get_files(connection, stored.find_job(connection, query.job).id)
            spec, files = uploads_as_files(connection, spec, files)
        start = {"spec": as_yaml(spec)}
    elif query.example:
        start = {"spec": next(each.text for each in EXAMPLES if each.verdict == query.example)}
    else:
        start = {} if query.yaml else {"model": query.model or next(iter(_models()))}
    posted = MultiDict([*start.items(), *form_files.as_fields(files)])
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
        job = submit_form(service, posted, replace(draft.submission, submitter=caller.name))
    except SpecError as error:
        return _show(request, caller, draft, list(error.problems), 422)
    except ApiError as error:  # Shown in the form, so that what was typed is not lost.
        return _show(request, caller, draft, [Problem("", error.detail)], error.status)
    return redirect(request, f"/jobs/{job.id}")
