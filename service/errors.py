"""The service's errors. A bad spec raises the engine's `SpecError` instead."""

from collections.abc import Mapping


class SetupError(Exception):
    """A setting or an argument is wrong. The message names it and the fix."""


class ApiError(Exception):
    """An error with an HTTP status. `code` is stable, so that programs can match on it."""

    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.headers = headers
