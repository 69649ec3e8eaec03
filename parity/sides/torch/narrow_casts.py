"""Runs a side without its casts to a narrower dtype."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.judge.dtypes import rounding_unit
from parity.sides.torch.internals import CAST, DispatchMode, version


class _KeepingWide(DispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype, self.avoided = dtype, set[torch.dtype]()
        self._sources = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        asked = kwargs.get("dtype")
        if func.is_view or asked is None or not asked.is_floating_point:
            return func(*args, **kwargs)
        if rounding_unit(asked) > rounding_unit(self.dtype):
            self.avoided.add(asked)
            wide = torch.promote_types(self.dtype, torch.float32)
            return func(*args, **{**kwargs, "dtype": wide})
        if func is not CAST:
            return func(*args, **kwargs)
        # In a 16-bit job the narrow dtype is the job's own, so undo only a cast down and back up.
        tensor: Tensor = args[0]
        source, written = self._sources.get(tensor, (None, 0))
        if source is not None and source.dtype == asked and written == version(tensor):
            self.avoided.add(tensor.dtype)
            return func(source, **kwargs)
        result = func(*args, **kwargs)
        if tensor.is_floating_point() and asked.itemsize < tensor.element_size():
            self._sources[result] = tensor.clone(), version(result)
        return result


@contextmanager
def without_narrow_casts(job_dtype: torch.dtype) -> Iterator[set[torch.dtype]]:
    """Yields a set that afterwards holds the dtypes whose rounding was avoided."""
    mode = _KeepingWide(job_dtype)
    with mode.active():
        yield mode.avoided
