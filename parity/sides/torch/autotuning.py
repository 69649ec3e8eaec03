"""Keeps Triton from tuning a kernel again for each size and dtype that is tried."""

import copy
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@contextmanager
def without_retuning() -> Iterator[None]:
    """A kernel that has been tuned keeps its configuration wherever that is allowed. Nothing is
    added to its cache, so the user's own later calls are tuned as ever."""
    tuners: Any = getattr(sys.modules.get("triton.runtime.autotuner"), "Autotuner", None)
    if tuners is None:
        yield
        return
    run = tuners.run

    def untuned(tuner: Any, *args: Any, **kwargs: Any) -> Any:
        if not tuner.cache:
            return run(tuner, *args, **kwargs)
        twin, best = copy.copy(tuner), next(reversed(tuner.cache.values()))

        def one_configuration(keywords: Any) -> list[Any]:
            allowed = type(tuner).prune_configs(twin, keywords)
            return [best if best in allowed else allowed[0]]

        vars(twin).update(
            cache=dict(tuner.cache),
            cache_results=False,
            prune_configs=one_configuration,
            _bench=lambda *_, **__: 0.0,
        )
        return run(twin, *args, **kwargs)

    tuners.run = untuned
    try:
        yield
    finally:
        tuners.run = run
