"""Reading a request: a body within its limit, and a query with no stray key."""

from collections.abc import AsyncIterator
from typing import Any

from fastapi import Request
from pydantic import BaseModel, model_validator

from parity.errors import unknown_name

from ..errors import Refused


class StrictQuery(BaseModel):
    """A misspelt filter would otherwise match everything."""

    @model_validator(mode="before")
    @classmethod
    def _known_keys(cls, value: Any) -> Any:
        for key in value if isinstance(value, dict) else ():
            if key not in cls.model_fields:
                raise ValueError(unknown_name("query parameter", key, cls.model_fields))
        return value


async def body_chunks(request: Request, limit: int, what: str) -> AsyncIterator[bytes]:
    """Raises `Refused` (413) as soon as the body is known to be over `limit` bytes."""
    refusal = Refused(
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


async def read_body(request: Request, limit: int, what: str) -> bytes:
    return b"".join([chunk async for chunk in body_chunks(request, limit, what)])
