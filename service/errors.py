"""What the service refuses, apart from a bad spec, which is `parity.core.errors.SpecError`."""

from collections.abc import Mapping


class SetupError(Exception):
    """A setting or an argument is wrong. The message names it and the fix."""


class Refused(Exception):
    """A request that cannot be granted. `code` is stable, for programs to match on."""

    def __init__(
        self, status: int, code: str, detail: str, headers: Mapping[str, str] | None = None
    ) -> None:
        super().__init__(detail)
        self.status = status
        self.code = code
        self.detail = detail
        self.headers = headers
