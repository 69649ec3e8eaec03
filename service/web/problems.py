"""Turns every error into a response of one shape: RFC 9457 problem details."""

from collections.abc import Mapping, Sequence
from http import HTTPStatus
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from sqlalchemy.exc import SQLAlchemyError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from parity.core.errors import Problem, SpecError, printable, shown

from ..errors import ApiError
from ..logs import log
from ..store.database import is_outage, reason

MEDIA_TYPE = "application/problem+json"


class FieldProblem(BaseModel):
    field: str = Field(description="A dotted path; empty for the document as a whole.")
    message: str


class ProblemDetails(BaseModel):
    type: str = Field(description="`urn:parity:` and the code.")
    title: str
    status: int
    code: str = Field(description="Stable, for programs to match on.")
    detail: str = Field(description="What is wrong, and what to do.")
    errors: list[FieldProblem] = []


def documented(*statuses: int) -> dict[int | str, dict[str, Any]]:
    """The OpenAPI `responses` of a route that can answer with these errors."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/ProblemDetails"}}}
    return {s: {"description": HTTPStatus(s).phrase, "content": content} for s in statuses}


def problem(
    status: int,
    code: str,
    detail: str,
    errors: Sequence[Problem] = (),
    headers: Mapping[str, str] | None = None,
) -> Response:
    body = ProblemDetails(
        type=f"urn:parity:{code}",
        title=HTTPStatus(status).phrase,
        status=status,
        code=code,
        detail=printable(detail),
        errors=[
            FieldProblem(field=printable(e.field), message=printable(e.message)) for e in errors
        ],
    )
    return Response(body.model_dump_json() + "\n", status, headers, MEDIA_TYPE)


async def as_problem(request: Request, error: Exception) -> Response:
    match error:
        case ApiError():
            return problem(error.status, error.code, error.detail, headers=error.headers)
        case SpecError():
            return problem(422, "invalid-spec", str(error), error.problems)
        case RequestValidationError():
            errors = [_parameter_problem(each) for each in error.errors()]
            return problem(422, "invalid-request", "\n".join(map(str, errors)), errors)
        case HTTPException():
            code = HTTPStatus(error.status_code).phrase.lower().replace(" ", "-")
            detail = f"{request.method} {shown(request.scope['path'])}: {error.detail}."
            return problem(error.status_code, code, detail, headers=error.headers)
        case ClientDisconnect():
            return problem(400, "incomplete-body", "The connection closed before the body ended.")
    if is_outage(error):
        log.warning("The database failed: %s", reason(error))
        detail = "The database is down or out of space. Try again; the service's log says which."
        return problem(503, "database-unavailable", detail, headers={"Retry-After": "2"})
    if isinstance(error, SQLAlchemyError):  # Uvicorn logs other errors itself.
        log.error("%s %s failed", request.method, request.scope["path"], exc_info=error)
    return problem(500, "internal-error", "The service failed. Its log has the cause.")


def _parameter_problem(detail: Mapping[str, Any]) -> Problem:
    field = ".".join(map(str, detail["loc"][1:]))
    if cause := detail.get("ctx", {}).get("error"):
        return Problem(field, str(cause))
    if detail["type"] == "missing":
        return Problem(field, "This is required: add it.")
    return Problem(field, f"Got {shown(detail['input'])}. {detail['msg'].replace('Input', 'It')}.")


def add_handlers(app: FastAPI) -> None:
    kinds = (ApiError, SpecError, RequestValidationError, HTTPException, ClientDisconnect)
    for kind in (*kinds, SQLAlchemyError, Exception):
        app.add_exception_handler(kind, as_problem)
