"""Submitting a job: from a form that is built from the model's schema, or as pasted YAML."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import Annotated, Any, Literal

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
from ...jobs.submission import Submission, submit
from ...web.guard import CurrentService, Reader, Submitter
from ..examples import EXAMPLES
from ..responses import PageQuery, PostedForm, page, page_router, public_address, redirect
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


@cache
def _models() -> dict[str, ModelEntry]:
    return {model.name: model for model in describe_models()}


def _draft(posted: MultiDict) -> Draft:
    body: str | dict[str, Any]
    problems: list[Problem] = []
    model, sections, specs = None, [], []
    if (name := posted.get("model")) is None:
        body = posted.get("spec", "").replace("\r\n", "\n")
    elif (model := _models().get(name)) is None:
        raise ApiError(404, "no-such-model", unknown_name("model", name, _models()))
    else:
        sections = form.sections(model, posted.get("reference.name"), posted.get("candidate.name"))
        fields = (each for section in sections for each in section.fields)
        body, problems = form.read_spec(model, fields, {k: posted.getlist(k) for k in posted})
    try:
        specs = parse_specs(body) if isinstance(body, str) else specs_from_data([body])
    except SpecError as error:
        problems += error.problems
    return Draft(posted, model, sections, body, specs, problems)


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
    return _show(request, caller, _draft(MultiDict(start)), [])


def _earlier_spec(service: Service, key: str, smallest: int | None) -> object:
    with service.database.read() as connection:
        job = stored.find_job(connection, key)
        if smallest is None:
            if specs := stored.get_specs(connection, job.id):
                return specs if specs[1:] else specs[0]
        else:
            case = stored.get_case(connection, job.id, smallest)
            if case and case.diagnosis and case.diagnosis.smallest:
                return case.diagnosis.smallest.spec
    raise ApiError(404, "no-such-spec", f"Job #{job.number} has no such spec to start from.")


@router.post("/new/check")
def check(request: Request, caller: Reader, posted: PostedForm) -> Response:
    """The form again, with its errors and its command. Nothing runs."""
    draft = _draft(posted)
    return _show(request, caller, draft, draft.problems)


@router.post("/new")
def run(
    request: Request, service: CurrentService, caller: Submitter, posted: PostedForm
) -> Response:
    draft = _draft(posted)
    if draft.problems:
        return _show(request, caller, draft, draft.problems, 422)
    try:
        job = submit(service, Submission(specs=draft.specs, submitter=caller.name))
    except SpecError as error:
        return _show(request, caller, draft, list(error.problems), 422)
    except ApiError as error:  # Shown in the form, so that what was typed is not lost.
        return _show(request, caller, draft, [Problem("", error.detail)], error.status)
    return redirect(request, f"/jobs/{job.id}")
