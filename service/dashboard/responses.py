"""Pages as responses: their headers, their errors, and the forms that they post."""

import re
from collections.abc import Callable, Coroutine
from dataclasses import replace
from http import HTTPStatus
from typing import Annotated, Any
from urllib.parse import parse_qsl, urlencode

from fastapi import APIRouter, Depends, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, RedirectResponse
from fastapi.routing import APIRoute
from jinja2 import Environment
from pydantic import model_validator
from sqlalchemy.exc import SQLAlchemyError
from starlette.datastructures import MultiDict

from parity.core.errors import SpecError
from parity.spec.reader import MAX_BYTES

from ..access.scopes import Scope
from ..access.tokens import Caller
from ..context import Service
from ..errors import ApiError
from ..jobs.planning import digest
from ..jobs.queries import select_job
from ..jobs.submission import Submission, submit
from ..store.records import Job
from ..store.tables import jobs
from ..web.multipart import MAX_FIELDS, read_multipart
from ..web.problems import ProblemDetails, as_problem
from ..web.requests import StrictQuery, read_body

#: The form field that takes files.
FILES = "file"


def root(request: Request) -> str:
    return str(request.app.state.templates.globals["root"])


def public_address(request: Request) -> str:
    """The service's address, for commands that the visitor runs on their own machine."""
    return str(request.app.state.service.settings.public_url or request.base_url).rstrip("/")


def is_htmx(request: Request) -> bool:
    return "hx-request" in request.headers


def page(
    request: Request, caller: Caller | None, template: str, /, status: int = 200, **values: Any
) -> Response:
    def here(**changes: object) -> str:
        """This page's address with some parameters changed; None removes one."""
        query = {**request.query_params, **changes}
        kept = urlencode({key: value for key, value in query.items() if value not in (None, "")})
        return f"{root(request)}{request.url.path}{'?' if kept else ''}{kept}"

    templates: Environment = request.app.state.templates
    text = templates.get_template(template).render(
        caller=caller,
        may_submit=bool(caller and caller.scope.allows(Scope.SUBMIT)),
        here=here,
        **values,
    )
    # Back, after signing out, must not show a stored page.
    caching = "no-store" if caller and caller.name else "private, no-cache"
    headers = {"Cache-Control": caching, "Vary": "HX-Request"}
    return HTMLResponse(text.encode(errors="replace"), status, headers)


def redirect(request: Request, path: str) -> Response:
    if is_htmx(request):  # htmx would follow a redirect and insert the whole page in one element.
        return Response(headers={"HX-Redirect": root(request) + path})
    return RedirectResponse(root(request) + path, HTTPStatus.SEE_OTHER)


def _page_of(request: Request) -> str:
    """The path that the visitor sees, which a posted form's or a polled fragment's is not."""
    if request.method == "GET" and not is_htmx(request):
        return f"{request.url.path}?{request.url.query}".rstrip("?")
    seen = request.headers.get("hx-current-url") or request.headers.get("referer", "")
    return re.sub(r"^\w+://[^/]*|#.*", "", seen).removeprefix(root(request))


async def error_page(request: Request, error: Exception) -> Response:
    """The API's error response, shown as a page."""
    answer = await as_problem(request, error)
    if answer.status_code == HTTPStatus.UNAUTHORIZED:
        back = _page_of(request)
        query = f"?{urlencode({'next': back})}" if back not in ("", "/") else ""
        return redirect(request, f"/sign-in{query}")
    problem = ProblemDetails.model_validate_json(bytes(answer.body))
    response = page(request, None, "error.html", problem.status, problem=problem)
    if wait := answer.headers.get("retry-after"):
        response.headers["Retry-After"] = wait
    return response


class _PageRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()

        async def handle_with_pages(request: Request) -> Response:
            try:
                return await handle(request)
            except (ApiError, SpecError, RequestValidationError, SQLAlchemyError) as error:
                return await error_page(request, error)

        return handle_with_pages


def page_router() -> APIRouter:
    return APIRouter(route_class=_PageRoute, include_in_schema=False)


class PageQuery(StrictQuery):
    @model_validator(mode="before")
    @classmethod
    def _without_blanks(cls, value: Any) -> Any:
        """A form sends its empty fields too."""
        return {k: v for k, v in value.items() if v != ""} if isinstance(value, dict) else value


async def _read_form(request: Request) -> MultiDict:
    """Its values are text, but for a `File` under `FILES`."""
    if request.headers.get("content-type", "").startswith("multipart/"):
        form = await read_multipart(request)
        return MultiDict(
            [*form.fields.multi_items(), *((f.field, f) for f in form.files if f.field == FILES)]
        )
    # Percent-encoding makes a spec up to three times as long.
    body = await read_body(request, 3 * MAX_BYTES, "a form")
    try:
        return MultiDict(parse_qsl(body.decode(), max_num_fields=MAX_FIELDS))
    except ValueError:
        detail = f"A form is URL-encoded UTF-8 with at most {MAX_FIELDS} fields; this is not."
        raise ApiError(400, "invalid-form", detail) from None


#: Declare this after the caller in a route, so that an unauthenticated body is never read.
PostedForm = Annotated[MultiDict, Depends(_read_form)]


def submit_form(service: Service, posted: MultiDict, submission: Submission) -> Job:
    """A form that is sent twice starts one job. Once that has ended, the form starts another: Back
    brings the same page again."""
    key = posted.get("once") and digest([posted["once"], submission.fingerprint])
    with service.database.read() as connection:
        ended = jobs.c.finished_at.is_not(None)
        while key and (earlier := select_job(connection, jobs.c.idempotency_key == key, ended)):
            key = digest([key, earlier.id])
    return submit(service, replace(submission, idempotency_key=key or None))
