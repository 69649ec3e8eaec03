"""The far end of a `Connection`: runs the functions that it is sent, and keeps what they make."""

import faulthandler
import pickle
from multiprocessing.connection import Connection
from traceback import format_exception
from typing import Any

from parity.core.errors import Raised, Refusal, SpecError, Unsupported, describe
from parity.sides.packing import encode
from parity.sides.result import Result

_kept: dict[int, Any] = {}


def kept(number: int) -> Any:
    return _kept[number]


def serve(connection: Connection) -> None:
    faulthandler.enable()
    while True:
        try:
            message = connection.recv_bytes()
        except (EOFError, ConnectionError):
            return
        try:
            replies = _answer(*pickle.loads(message))
        except (Exception, SystemExit) as error:
            replies = encode({"error": described(error)})
        for reply in replies:
            connection.send_bytes(reply)


def _answer(function: Any, arguments: Any, keep_as: int | None, released: list[int]) -> list[Any]:
    for number in released:
        _kept.pop(number, None)
    value = function(*arguments)
    if keep_as is not None:
        _kept[keep_as], value = value, None
    if isinstance(value, Result):
        return encode({"is_result": True}, value.to_data())
    return encode({}, value)


def described(error: BaseException) -> dict[str, Any]:
    cause = error.cause if isinstance(error, Raised) else error
    kinds = (kind.__name__ for kind in (SpecError, Unsupported, Refusal) if isinstance(cause, kind))
    return {
        "kind": next(kinds, "Relayed"),
        "stage": error.stage if isinstance(error, Raised) else None,
        "message": describe(cause),
        "problems": list(map(vars, cause.problems)) if isinstance(cause, SpecError) else [],
        "traceback": "".join(format_exception(cause)),
    }
