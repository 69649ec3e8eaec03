"""The alternatives to `tolerance: auto`: a fixed tolerance, or a budget for a lossy candidate."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any, Self

from pydantic import Field, model_validator

from parity.core.errors import shown, unknown_name
from parity.core.settings import NonNegative, Probability, Settings, canonical, validate


class Closeness(Settings):
    """`|candidate - reference| <= atol + rtol * |reference|` for every element."""

    rtol: NonNegative
    atol: NonNegative


class Tolerance(Settings):
    """A fixed tolerance. It alone gives the verdict, as `torch.testing.assert_close` would."""

    rtol: NonNegative | None = None
    atol: NonNegative | None = None
    tensors: dict[str, Closeness] = Field(
        default={},
        description="By glob pattern over a tensor's name or kind; the first match wins. "
        "A tensor that nothing covers is judged as under `auto`.",
    )

    @classmethod
    def prepare(cls, value: Any) -> Any:
        if not isinstance(value, Mapping):
            return value
        inline = {k: v for k, v in value.items() if isinstance(v, Mapping) and k != "tensors"}
        if not inline or "tensors" in value:
            return value
        return {**{k: v for k, v in value.items() if k not in inline}, "tensors": inline}

    @model_validator(mode="after")
    def _both_or_neither(self) -> Self:
        if (self.rtol is None) != (self.atol is None):
            present, absent = ("rtol", "atol") if self.atol is None else ("atol", "rtol")
            raise ValueError(
                f"{present} is set and {absent} is not, and a default for it could hide a failure. "
                f"Set {absent} too; 0 is allowed."
            )
        if self.rtol is None and not self.tensors:
            raise ValueError("It is empty. Write auto, or set rtol and atol.")
        return self

    def pattern_for(self, name: str, kind: str) -> str | None:
        return next((p for p in self.tensors if p in (name, kind) or fnmatchcase(name, p)), None)

    def for_tensor(self, name: str, kind: str) -> Closeness | None:
        if (pattern := self.pattern_for(name, kind)) is not None:
            return self.tensors[pattern]
        if self.rtol is None or self.atol is None:
            return None
        return Closeness(rtol=self.rtol, atol=self.atol)


class Budget(Settings):
    """How much a candidate that is lossy on purpose may lose."""

    min_snr_db: float | None = Field(
        default=None, allow_inf_nan=False, description="Minimum signal-to-noise ratio per tensor."
    )
    max_kl: NonNegative | None = Field(
        default=None, description="Maximum mean KL divergence per token of the logits, in nats."
    )
    min_top1: Probability | None = Field(
        default=None, description="Minimum share of positions whose top token agrees."
    )

    @model_validator(mode="after")
    def _states_something(self) -> Self:
        if self.min_snr_db is None and self.max_kl is None and self.min_top1 is None:
            raise ValueError("It is empty. Set min_snr_db, max_kl or min_top1.")
        return self


def read_tolerance(value: object) -> object:
    """Pick the form before validating, so that errors are only about the form the user meant."""
    if isinstance(value, Tolerance | Budget):
        return value
    if value is None or (isinstance(value, str) and canonical(value) == "auto"):
        return "auto"
    if not isinstance(value, Mapping):
        got = unknown_name("tolerance", value, ["auto"]) if isinstance(value, str) else None
        raise ValueError(
            f"{got or f'Got {shown(value)}.'} For a fixed one write {{rtol: 1e-5, atol: 1e-5}}."
        )
    lossy = any(canonical(str(key)).startswith(("min-", "max-")) for key in value)
    return validate(Budget, value) if lossy else validate(Tolerance, value)
