"""The reference's runs on the probes' trials, kept on disk for later jobs.

The original inputs always run afresh, and their results are part of the key. So a reference that
has changed in a way that no file shows, such as through a setting that it reads, still misses.
"""

from dataclasses import dataclass, field
from typing import Any

import torch

from parity.cache.keys import Opaque, digest
from parity.cache.store import Store
from parity.comparison.runs import ReferenceRuns
from parity.core.errors import SideError
from parity.runners.environment import describe_environment
from parity.runners.result import Result

# A trial holds each gradient in float32 and in float64.
_BYTES_PER_WEIGHT = 12


@dataclass(kw_only=True)
class ReferenceCache:
    """One reference's entry in the store."""

    store: Store
    #: A digest of the reference's code and settings.
    identity: str
    #: The user's code may depend on anything. So it runs on every trial in the job's dtype, and
    #: only its widened runs are kept, under a key that includes those results.
    user_code: bool
    #: How many of the present case's runs have come from earlier jobs.
    reused: int = 0
    _open: bool = False
    _key: str | None = None
    _stored: dict[str, Any] = field(default_factory=dict)
    _used: dict[str, Any] = field(default_factory=dict)
    _bytes: int = 0

    def open(self) -> None:
        """For one case's checks."""
        self._open, self.reused = True, 0

    def close(self) -> None:
        """Before diagnosis, which alters the reference on purpose."""
        self._open = False
        if self._key and not self._used.keys() <= self._stored.keys():
            self.store.write(self._key, dict(self._used))

    def backed(self, runs: ReferenceRuns, original: ReferenceRuns) -> ReferenceRuns:
        """`runs` with this cache behind it, or as it is if its results cannot be kept."""
        too_large = runs.runner.weight_count * _BYTES_PER_WEIGHT > self.store.largest_entry
        if not self._open or runs.trial.calls or too_large:
            return runs
        try:
            if self._key is None:
                self._key = self._key_of(original)
                self._stored = self.store.read(self._key)
            return _CachedRuns(runs, self)
        except (Opaque, SideError):
            return runs

    def _key_of(self, original: ReferenceRuns) -> str:
        runner = original.runner
        return digest(
            self.identity,
            describe_environment().model_dump_json(),
            (str(runner.device), runner.dtype, runner.seed, runner.instance().switches),
            runner.weights,
            [
                run.tensors
                for run in (original.result(original.grad), original.oracle(original.grad))
            ],
        )

    def find(self, name: str, device: torch.device) -> Result | None:
        if name not in self._stored:
            return None
        self.reused += 1
        return self.keep(name, Result.from_data(self._stored[name], device))

    def keep(self, name: str, result: Result) -> Result:
        size = sum(tensor.nbytes for tensor in result.tensors.values() if tensor is not None)
        if self._open and self._bytes + size <= self.store.largest_entry and name not in self._used:
            self._used[name] = result.to_data()
            self._bytes += size
        return result


class _CachedRuns(ReferenceRuns):
    def __init__(self, runs: ReferenceRuns, cache: ReferenceCache) -> None:
        super().__init__(runs.runner, runs.trial, grad=runs.grad, backward=runs.backward)
        example, self._cache = self.trial.example, cache
        # A probe changes which outputs are selected only through the arguments.
        parts = vars(example) | {"select": None}
        # Which arguments are one tensor selects a path in attention modules.
        tensors = [id(tensor) for tensor in example.tensors().values()]
        aliases = list(map(tensors.index, tensors))
        self._name = digest(parts, aliases, self.trial.weights, self.runner.train)

    def _run(self, grad: bool, dtype: torch.dtype | None) -> Result:
        if dtype is None and self._cache.user_code:
            return super()._run(grad, dtype)
        live = self.result(grad).tensors if self._cache.user_code else None
        name = digest(self._name, grad, self.backward, dtype, live)
        found = self._cache.find(name, self.runner.device)
        return found or self._cache.keep(name, super()._run(grad, dtype))
