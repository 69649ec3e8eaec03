"""Runs a side without its casts to a narrower dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.utils.weak import WeakTensorKeyDictionary

from parity.judge.dtypes import rounding_unit
from parity.sides.torch.internals import CAST, version
from parity.sides.torch.operators import Operation, intercepting


@contextmanager
def without_narrow_casts(job_dtype: torch.dtype) -> Iterator[set[torch.dtype]]:
    """Yields a set that afterwards holds the dtypes whose rounding was avoided."""
    avoided, sources = set[torch.dtype](), WeakTensorKeyDictionary()

    def around(operation: Operation) -> Any:
        func, kwargs, asked = operation.func, operation.kwargs, operation.kwargs.get("dtype")
        if func.is_view or asked is None or not asked.is_floating_point:
            return operation.run()
        if rounding_unit(asked) > rounding_unit(job_dtype):
            avoided.add(asked)
            wide = torch.promote_types(job_dtype, torch.float32)
            return func(*operation.args, **{**kwargs, "dtype": wide})
        if func is not CAST:
            return operation.run()
        # In a 16-bit job the narrow dtype is the job's own, so undo only a cast down and back up.
        source, written = sources.get(tensor := operation.args[0], (None, 0))
        if source is not None and source.dtype == asked and written == version(tensor):
            avoided.add(tensor.dtype)
            return func(source, **kwargs)
        result = operation.run()
        if tensor.is_floating_point() and asked.itemsize < tensor.element_size():
            sources[result] = tensor.clone(), version(result)
        return result

    with intercepting(around):
        yield avoided
