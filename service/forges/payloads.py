"""Parses a delivery's JSON in little memory. As Python objects it could take 25 times its size."""

import json
import re
from typing import Any

from ..errors import ApiError

# The longest field that is read has 1,000 characters, and JSON writes one in up to 12 bytes.
_LONGEST_STRING = 2**14
# What is left of a pull request's delivery, the largest kind, is some tens of kilobytes.
_MAX_KEPT_BYTES = 2**20
_STRING = rb'"[^"\\]*+(?:\\.[^"\\]*+)*+"'
_STRING_OR_LIST = re.compile(rb'[^"\[]*+(' + _STRING + rb"|\[)", re.DOTALL)
_NEXT_BRACKET = re.compile(rb'[^"\[\]]*+(?:' + _STRING + rb'[^"\[\]]*+)*+([\[\]])', re.DOTALL)


def parse_payload(text: bytes) -> dict[str, Any]:
    """Its lists are empty and its very long strings are None: nothing that is read is in those.
    Raises `ApiError`."""
    try:
        payload = json.loads(_without_bulk(text))
    except (ValueError, RecursionError):
        payload = None
    if not isinstance(payload, dict):
        raise ApiError(
            400, "bad-payload", "The body is not a JSON object, or a form with one as `payload`."
        )
    return payload


def _without_bulk(text: bytes) -> bytearray:
    kept, position = bytearray(), 0

    def keep(end: int) -> None:
        if len(kept) + end - position > _MAX_KEPT_BYTES:
            raise ApiError(
                413,
                "too-large",
                f"Apart from its lists and long texts, the payload is over the limit of "
                f"{_MAX_KEPT_BYTES:,} bytes.",
            )
        kept.extend(text[position:end])

    while found := _STRING_OR_LIST.match(text, position):
        start, end = found.span(1)
        if text.startswith(b"[", start):
            keep(start)
            kept += b"[]"
            end = _end_of_list(text, end)
        elif end - start > _LONGEST_STRING:
            keep(start)
            kept += b"null"
        else:
            keep(end)
        position = end
    keep(len(text))
    return kept


def _end_of_list(text: bytes, position: int) -> int:
    depth = 1
    while depth:
        if (found := _NEXT_BRACKET.match(text, position)) is None:
            raise ValueError("a list does not end")
        depth += 1 if found[1] == b"[" else -1
        position = found.end()
    return position
