"""The reference's runs on the probes' trials, kept for later jobs.

The case as given always runs afresh, and its results are part of the key. So a reference that has
changed in a way that no file shows, such as through a setting that it reads, still misses.
"""

from dataclasses import dataclass, field, fields
from typing import Any

import torch

from parity.cache.keys import Opaque, digest
from parity.cache.store import Store
from parity.comparison.runs import ReferenceRuns
from parity.comparison.trial import Trial
from parity.core.errors import SideError
from parity.runners.environment import describe_environment
from parity.runners.result import as_data, from_data
from parity.runners.torch.instance import Results
from parity.runners.torch.runner import Side

# A trial holds each gradient in float32 and in float64.
_BYTES_PER_WEIGHT = 12


@dataclass(kw_only=True)
class CachedReference:
    """One reference's entry in the store."""

    store: Store
    #: A digest of the reference's code and settings.
    identity: str
    #: False for the user's own code, which may depend on anything. It then runs on every trial in
    #: the job's dtype, and only the wider runs, which those results must lead to, are kept.
    known: bool
    #: How many of the present case's runs have come from earlier jobs.
    reused: int = 0
    _open: bool = False
    _key: str | None = None
    _kept: dict[str, Any] = field(default_factory=dict)
    _used: dict[str, Any] = field(default_factory=dict)
    _bytes: int = 0

    def open(self) -> None:
        """For one case's checks."""
        self._open, self.reused = True, 0

    def close(self) -> None:
        """Before diagnosis, which alters the reference on purpose."""
        self._open = False
        if self._key and not self._used.keys() <= self._kept.keys():
            self.store.write(self._key, dict(self._used))

    def runs(
        self, given: ReferenceRuns, trial: Trial, *, grad: bool, backward: bool
    ) -> ReferenceRuns | None:
        """None if runs on this trial cannot be kept."""
        side = given.side
        too_large = side.elements * _BYTES_PER_WEIGHT > self.store.largest_entry
        if not self._open or trial.calls or too_large:
            return None
        try:
            if self._key is None:
                self._key = self._key_of(given)
                self._kept = self.store.read(self._key)
            name = _digest_of(trial, side)
        except (Opaque, SideError):
            return None
        return _CachedRuns(side, trial, grad=grad, backward=backward, cache=self, name=name)

    def _key_of(self, given: ReferenceRuns) -> str:
        side = given.side
        return digest(
            self.identity,
            describe_environment().model_dump_json(),
            (str(side.device), side.dtype, side.seed, side.switches),
            side.weights,
            [run.tensors for run in (given.results(given.grad), given.oracle(given.grad))],
        )

    def find(self, name: str, device: torch.device) -> Results | None:
        if name not in self._kept:
            return None
        self.reused += 1
        return self.keep(name, from_data(self._kept[name], device))

    def keep(self, name: str, results: Results) -> Results:
        size = sum(tensor.nbytes for tensor in results.tensors.values() if tensor is not None)
        plain = all(isinstance(text, str) for text in results.texts.values())
        fits = self._bytes + size <= self.store.largest_entry
        if self._open and plain and fits and name not in self._used:
            self._used[name] = as_data(results)
            self._bytes += size
        return results


def _digest_of(trial: Trial, side: Side) -> str:
    example = trial.example
    # A probe changes which outputs are selected only through the arguments.
    parts = {f.name: getattr(example, f.name) for f in fields(example) if f.name != "select"}
    # Which arguments are one tensor selects a path in attention modules.
    tensors = [id(tensor) for tensor in example.tensors().values()]
    return digest(parts, list(map(tensors.index, tensors)), trial.weights, side.train)


class _CachedRuns(ReferenceRuns):
    def __init__(
        self,
        side: Side,
        trial: Trial,
        *,
        grad: bool,
        backward: bool,
        cache: CachedReference,
        name: str,
    ) -> None:
        super().__init__(side, trial, grad=grad, backward=backward)
        self._cache, self._name = cache, name

    def _run(self, grad: bool, dtype: torch.dtype | None) -> Results:
        if dtype is None and not self._cache.known:
            return super()._run(grad, dtype)
        live = None if self._cache.known else self.results(grad).tensors
        name = digest(self._name, grad, self.backward, dtype, live)
        found = self._cache.find(name, self.side.device)
        return found or self._cache.keep(name, super()._run(grad, dtype))
