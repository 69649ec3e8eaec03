"""Submitting a job: from a form that is built from the model's schema, or as pasted YAML."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal, NamedTuple

from fastapi import Query, Request, Response
from pydantic import Field
from starlette.datastructures import MultiDict

from parity.core.errors import Problem, SpecError, unknown_name
from parity.spec.loading import parse_specs, specs_from_data
from parity.spec.schema import Spec

from ...access.tokens import Caller
from ...catalog import ModelEntry, describe_models
from ...context import Service
from ...errors import ApiError
from ...jobs import queries as stored
from ...jobs.submission import Submission, check_specs, submit
from ...web.guard import CurrentService, Reader, Submitter
from ..examples import EXAMPLES
from ..responses import PageQuery, PostedForm, form_key, page, page_router, public_address, redirect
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
    specs: list[Spec]
    problems: list[Problem]
    #: Why no live worker could take it.
    waits: str | None


class Checked(NamedTuple):
    specs: list[Spec]
    problems: list[Problem]
    waits: str | None


@cache
def _models() -> dict[str, ModelEntry]:
    return {model.name: model for model in describe_models()}


def _problems(service: Service, body: str | Mapping[str, Any]) -> Checked:
    try:
        specs = parse_specs(body) if isinstance(body, str) else specs_from_data([body])
        return Checked(specs, [], check_specs(service, specs))
    except SpecError as error:
        return Checked([], list(error.problems), None)


def _draft(service: Service, posted: MultiDict) -> Draft:
    if (name := posted.get("model")) is None:
        text = posted.get("spec", "").replace("\r\n", "\n")
        return Draft(posted, None, [], text, *_problems(service, text))
    if (model := _models().get(name)) is None:
        raise ApiError(404, "no-such-model", unknown_name("model", name, _models()))
    sections = form.sections(model, posted.get("reference.name"), posted.get("candidate.name"))
    fields = [each for section in sections for each in section.fields]
    names, values = [each.name for each in fields], {key: posted.getlist(key) for key in posted}
    body, problems = form.read_spec(model, fields, values)
    specs, _, waits = checked = _problems(service, body)
    # A check stops at its first problems. Without the fields that have them, it finds the next.
    while wrong := form.place_problems(checked.problems, names).keys() & values.keys():
        problems += checked.problems
        values = {key: texts for key, texts in values.items() if key not in wrong}
        checked = _problems(service, form.read_spec(model, fields, values)[0])
    if values.keys() == posted.keys():
        problems += checked.problems
    return Draft(posted, model, sections, body, specs, list(dict.fromkeys(problems)), waits)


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
        command=form.curl(public_address(request), draft.body, token=bool(caller.name)),
    )


@router.get("/new")
def new_job_page(
    request: Request, service: CurrentService, caller: Reader, query: Annotated[NewQuery, Query()]
) -> Response:
    if query.job is not None:
        start = {"spec": as_yaml(_earlier_spec(service, query.job, query.smallest))}
    elif query.example:
        start = {"spec": next(each.text for each in EXAMPLES if each.verdict == query.example)}
    else:
        start = {} if query.yaml else {"model": query.model or next(iter(_models()))}
    return _show(request, caller, _draft(service, MultiDict(start)), [])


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
    draft = _draft(service, posted)
    if "as-yaml" in posted and draft.model:
        draft = _draft(service, MultiDict(spec=as_yaml(draft.body) + _unread(draft)))
    return _show(request, caller, draft, draft.problems)


@router.post("/new")
def run(
    request: Request, service: CurrentService, caller: Submitter, posted: PostedForm
) -> Response:
    draft = _draft(service, posted)
    if draft.problems:
        return _show(request, caller, draft, draft.problems, 422)
    try:
        key = form_key(posted, [spec.to_data() for spec in draft.specs])
        submission = Submission(specs=draft.specs, submitter=caller.name, idempotency_key=key)
        job = submit(service, submission)
    except SpecError as error:
        return _show(request, caller, draft, list(error.problems), 422)
    except ApiError as error:  # Shown in the form, so that what was typed is not lost.
        return _show(request, caller, draft, [Problem("", error.detail)], error.status)
    return redirect(request, f"/jobs/{job.id}")
