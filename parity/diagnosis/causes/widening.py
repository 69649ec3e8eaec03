"""A narrow intermediate that the reference has no counterpart for, such as a block's accumulator.

No change of the reference can imitate that. So the candidate is changed instead: its narrow
tensors are kept wide, and the cause stands if the judge then passes all that it had failed.
"""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakTensorKeyDictionary

from parity.diagnosis.failure import Failure
from parity.judge.dtypes import dtype_name, rounding_unit
from parity.report.base import Verdict
from parity.sides.result import Key
from parity.sides.torch.internals import CAST, DispatchMode, version


class _Widening(DispatchMode):
    def __init__(self, dtype: torch.dtype) -> None:
        super().__init__()
        self.dtype = dtype
        #: The dtypes whose rounding was taken away.
        self.undone: set[torch.dtype] = set()
        self._sources = WeakTensorKeyDictionary()

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        asked = kwargs.get("dtype")
        if func.is_view or asked is None or not asked.is_floating_point:
            return func(*args, **kwargs)
        if rounding_unit(asked) > rounding_unit(self.dtype):
            self.undone.add(asked)
            wide = torch.promote_types(self.dtype, torch.float32)
            return func(*args, **{**kwargs, "dtype": wide})
        if func is not CAST:
            return func(*args, **kwargs)
        # In 16 bits the job's own dtype is the narrow one: undo a trip there and straight back.
        tensor: Tensor = args[0]
        source, written = self._sources.get(tensor, (None, 0))
        if source is not None and source.dtype == asked and written == version(tensor):
            self.undone.add(tensor.dtype)
            return func(source, **kwargs)
        result = func(*args, **kwargs)
        if tensor.is_floating_point() and asked.itemsize < tensor.element_size():
            self._sources[result] = tensor.clone(), version(result)
        return result


def widened(failure: Failure) -> str | None:
    comparison, mode = failure.comparison, _Widening(failure.pair.dtype)
    rows = failure.failed_rows
    instance = failure.candidate
    with mode.active():
        results = instance.run(comparison.candidate.request(failure.grad))
    if len(mode.undone) != 1 or not rows:
        return None
    for row in rows:
        key = Key(row.kind, row.name)
        if (values := results.tensors.get(key)) is None or row.worst is None:
            return None
        sample = comparison.sample(key, failure.grad)
        sample = replace(sample, candidate=values.to(sample.candidate))
        if (judged := comparison.judge(sample, failure.grad)) and judged.verdict != Verdict.PASS:
            return None
    return f"it rounds an intermediate to {dtype_name(mode.undone.pop())}, and passes without that"
