"""Reads a request: a body of limited size, and a query without unknown parameters."""

import json
import re
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import IO, Annotated, Any

from fastapi import Request
from fastapi.concurrency import run_in_threadpool
from pydantic import BaseModel, Field, model_validator

from parity.core.errors import SpecError, unknown_name
from parity.spec.loading import Checked, checked_specs
from parity.spec.reader import read_documents

from ..errors import ApiError

#: A body up to the size of a spec never touches the disk.
IN_MEMORY_BYTES = 2**20
#: A row's number or id, from which a page of a list goes on.
Cursor = Annotated[int | None, Field(ge=0, lt=2**53)]


class StrictQuery(BaseModel):
    """Rejects unknown parameters, because a misspelt filter would silently match everything."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_name("query parameter", key, cls.model_fields))
        return value


class Page(StrictQuery):
    limit: int = Field(default=50, ge=1, le=500)
    before: Cursor = Field(default=None, description="The last id seen.")


async def body_chunks(request: Request, limit: int, what: str) -> AsyncIterator[bytes]:
    """Raises `ApiError` (413) as soon as the body is known to be over `limit` bytes."""
    refusal = ApiError(
        413, "too-large", f"The body is over the limit of {limit:,} bytes for {what}."
    )
    declared = request.headers.get("content-length", "")
    if declared.isdecimal() and int(declared) > limit:
        raise refusal
    received = 0
    async for chunk in request.stream():
        if (received := received + len(chunk)) > limit:
            raise refusal
        yield chunk


@asynccontextmanager
async def body_file(request: Request, limit: int, what: str) -> AsyncIterator[IO[bytes]]:
    """For a body that may be large, and so waits on disk. The file's position is at its end."""
    try:
        with tempfile.SpooledTemporaryFile(IN_MEMORY_BYTES) as file:
            async for chunk in body_chunks(request, limit, what):
                await run_in_threadpool(file.write, chunk)
            yield file
    except OSError as error:
        raise ApiError(507, "disk-full", f"Cannot store the body: {error.strerror}.") from None


async def read_body(request: Request, limit: int, what: str) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(request, limit, what)])


def specs_in(body: bytes, content_type: str) -> Checked:
    """Parse the body whatever its content type: by default, curl labels every body a form."""
    advice = "Send a file with `curl --data-binary @FILE`"
    if "form-urlencoded" not in content_type or b"\n" in body or _is_json(body):
        return checked_specs(read_documents(body))
    advice += ": `-d @FILE` drops its line breaks."
    # On one line, a comment would silently swallow the rest of the spec.
    if re.search(rb"(^|\s)#", body):
        raise SpecError.at("", f"The body is one line with a # in it. {advice}")
    try:
        return checked_specs(read_documents(body))
    except SpecError as error:
        if body and not error.problems[0].field:
            raise SpecError.at("", f"{error} {advice}") from None
        raise


def _is_json(body: bytes) -> bool:
    try:
        json.loads(body)
    except (ValueError, RecursionError):
        return False
    return True
