"""What a token may do."""

from enum import StrEnum


class Scope(StrEnum):
    """Each scope includes the ones before it."""

    READ = "read"
    SUBMIT = "submit"
    #: Also attach code to a spec.
    CODE = "code"
    ADMIN = "admin"

    def allows(self, wanted: "Scope") -> bool:
        order = list(Scope)
        return order.index(self) >= order.index(wanted)
