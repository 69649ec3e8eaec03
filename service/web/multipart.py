"""Reads a multipart form of limited size: a spec, and the files attached to it."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import NamedTuple

from fastapi import Request
from starlette.datastructures import MultiDict
from starlette.formparsers import MultiPartException, MultiPartParser

from parity.core.errors import SpecError
from parity.spec.reader import MAX_BYTES

from ..errors import ApiError
from ..jobs import attachments
from .requests import body_chunks

# The largest model's form on the dashboard has about 60 fields, and one for each attached file.
MAX_FIELDS = 500 + attachments.MAX_FILES


class File(NamedTuple):
    field: str
    name: str
    content: bytes


@dataclass(frozen=True)
class Form:
    fields: MultiDict
    files: list[File]


async def read_multipart(request: Request) -> Form:
    async def chunks() -> AsyncGenerator[bytes, None]:
        limit = MAX_BYTES + attachments.MAX_BYTES
        async for chunk in body_chunks(request, limit, "a spec and its attached files"):
            yield chunk

    limits = {"max_files": attachments.MAX_FILES + 1, "max_fields": MAX_FIELDS}
    try:
        parsed = await MultiPartParser(
            request.headers, chunks(), **limits, max_part_size=MAX_BYTES
        ).parse()
    except (MultiPartException, ValueError, KeyError) as error:
        detail = f"The form cannot be read: {getattr(error, 'message', error)}"
        raise ApiError(400, "invalid-form", detail) from None
    fields, files = [], []
    for field, value in parsed.multi_items():
        if isinstance(value, str):
            fields += [(field, value)] if value else []
        elif value.filename:  # A browser sends a nameless one if no file was chosen.
            files.append(File(field, value.filename, await value.read()))
    await parsed.close()
    return Form(MultiDict(fields), files)


def spec_of(form: Form) -> bytes:
    found = [file.content for file in form.files if file.field == "spec"]
    found += [text.encode(errors="replace") for text in form.fields.getlist("spec")]
    if len(found) != 1:
        raise SpecError.at(
            "",
            "In a form, the spec is the one field named spec: curl -F spec=@spec.yaml -F "
            "file=@kernel.py. Or send it as the whole body, with --data-binary @spec.yaml.",
        )
    return found[0]
