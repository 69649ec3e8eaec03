"""Narrows down a failure that is gone once a compiled candidate runs eagerly."""

import re

import torch

from parity.core.descriptors import COMPILED
from parity.core.errors import SideError
from parity.diagnosis.failure import Failure

# Each does what the one before it does, and more.
_BACKENDS = {
    "eager": "it is in what dynamo captures",
    "aot_eager": "it comes from AOT autograd's tracing or decompositions",
}


def ran_compiled(failure: Failure) -> bool:
    events = failure.pair.original.candidate.events
    return any(re.search(COMPILED, event) for event in events)


def narrow_by_backend(failure: Failure) -> str:
    passing: list[str] = []
    for backend, meaning in _BACKENDS.items():
        failure.clock.check()
        try:
            with torch.compiler.set_stance("default", force_backend=backend):
                failed = failure.pair.compare(failure.trial.of("diagnosis")).failed
        except SideError:
            continue
        if failed:
            others = f" and passes with {' and '.join(passing)}" if passing else ""
            return f"It fails with the back end {backend}{others}, so {meaning}."
        passing.append(backend)
    if not passing:
        return "It could not be compiled with another back end."
    return (
        f"It passes with the back end{'s' * (len(passing) > 1)} {' and '.join(passing)}, so the "
        "fault is in its own back end (inductor, unless it names another)."
    )
