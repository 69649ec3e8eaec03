"""What a run did, seen through torch's profiler: unlike a hook or a mode, it changes no path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from parity.runners.torch.internals import profiled

_NOTABLE = re.compile(
    r"aten::.*(attention|softmax|norm(?!al)|mm$|conv|transformer|rnn|lstm|gru|cross_entropy)"
    # Anything that is not torch's own: a custom operator or autograd function, or a marked region.
    r"|(?!aten::|autograd::|torch::|detach|__|Pregraph|AOTDisp|PythonDisp|TorchDynamo|entire_)"
    r"(?!.*Backward\d$)"
)


@dataclass
class Trace:
    #: Operators, autograd functions and compiled regions, in order. Empty if it was not recorded.
    events: list[str] = field(default_factory=list)
    #: The most bytes of CPU tensors alive at once, among those allocated during the run.
    cpu_peak: int = 0


def notable_kernels(events: list[str]) -> list[str]:
    """The events worth a reader's time."""
    names = dict.fromkeys(re.sub(r"(Region): .*", r"\1", event) for event in dict.fromkeys(events))
    return [name[:120] for name in names if _NOTABLE.match(name)][:40]


def _names(events: list[Any]) -> Iterator[str]:
    """What ran on one thread, leaving out the compiler's own work."""
    compiling = None
    for event in events:
        kind = event.kind()
        if compiling is not None:
            compiling = None if kind == "pop" and event.handle() == compiling else compiling
        elif kind == "push":
            if (name := event.name()).startswith("dynamo") or name.endswith("(dynamo_timed)"):
                compiling = event.handle()
            else:
                yield name


@contextmanager
def traced(*, memory: bool = False) -> Iterator[Trace]:
    """Yields a trace that is filled on exit. Inside a user's own profiler it stays empty."""
    trace = Trace()
    with profiled(memory=memory) as threads:
        yield trace
    trace.events = [name for thread in threads for name in _names(thread)]
    if memory:
        events = [event for thread in threads for event in thread]
        changes = [event for event in events if event.kind() == "memory_alloc"]
        if len(threads) > 1:
            changes.sort(key=events[0].cpu_elapsed_us)
        trace.cpu_peak = max(accumulate((e.cpu_memory_usage() for e in changes), initial=0))
