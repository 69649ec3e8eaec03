"""What a run did, seen through torch's profiler: unlike a hook or a mode, it changes no path."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any

from parity.sides.torch.internals import has_profiler, profiled

_NOTABLE = re.compile(
    r"aten::.*(attention|softmax|norm(?!al)|mm$|conv|transformer|rnn|lstm|gru|cross_entropy)"
    # Anything that is not torch's own: a custom operator or autograd function, or a marked region.
    r"|(?!aten::|autograd::|torch::|detach|__|Pregraph|AOTDisp|PythonDisp|TorchDynamo|entire_)"
    r"(?!.*Backward\d$)"
)
# Torch chooses what runs inside these, by dtype among other things; or `streaming.py` does.
_TORCHS_OWN = re.compile(
    r"aten::|.*Backward\d$|.*(AccumulateGrad|CopySlices|CopyBackwards)|Streamed"
)
# These compute nothing, and come and go with the dtype.
_BOOKKEEPING = re.compile(
    r"aten::(to|_to_copy|type_as|copy_|clone|contiguous|detach_?|lift_fresh|empty.*|equal|item)$"
    r"|detach|PythonDispatchMode|autograd::|.*Backward\d$|torch::autograd|Streamed"
)


@dataclass
class Trace:
    #: Operators, autograd functions and compiled regions, in order. Empty if it was not recorded.
    events: list[str] = field(default_factory=list)
    #: Those that the code called itself, and not torch on its behalf; sorted, each once.
    operators: list[str] = field(default_factory=list)
    #: The most bytes of CPU tensors alive at once, among those allocated during the run.
    cpu_peak: int = 0


def can_trace() -> bool:
    return has_profiler()


def notable_kernels(events: list[str]) -> list[str]:
    """The events worth a reader's time."""
    names = dict.fromkeys(re.sub(r"(Region): .*", r"\1", event) for event in dict.fromkeys(events))
    return [name[:120] for name in names if _NOTABLE.match(name)][:40]


def _names(events: list[Any]) -> Iterator[tuple[str, bool]]:
    """What ran on one thread, leaving out the compiler's own work; and whether torch called it."""
    compiling = inside = None
    for event in events:
        kind = event.kind()
        if kind == "pop":
            compiling = None if event.handle() == compiling else compiling
            inside = None if event.handle() == inside else inside
        elif kind == "push" and compiling is None:
            if (name := event.name()).startswith("dynamo") or name.endswith("(dynamo_timed)"):
                compiling = event.handle()
            else:
                yield name, inside is not None
                if inside is None and _TORCHS_OWN.match(name):
                    inside = event.handle()


@contextmanager
def traced(*, memory: bool = False) -> Iterator[Trace]:
    """Yields a trace that is filled on exit. Inside a user's own profiler it stays empty."""
    trace = Trace()
    with profiled(memory=memory) as threads:
        yield trace
    names = [each for thread in threads for each in _names(thread)]
    trace.events = [name for name, _ in names]
    # Autograd adds gradients up in place, but not under a dispatch mode.
    called = {"aten::add" if name == "aten::add_" else name for name, inner in names if not inner}
    trace.operators = sorted(name for name in called if not _BOOKKEEPING.match(name))
    if memory:
        events = [event for thread in threads for event in thread]
        changes = [event for event in events if event.kind() == "memory_alloc"]
        if len(threads) > 1:
            changes.sort(key=events[0].cpu_elapsed_us)
        trace.cpu_peak = max(accumulate((e.cpu_memory_usage() for e in changes), initial=0))
