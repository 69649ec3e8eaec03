"""Records which operators a block of code calls, or which tensors it reads."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from parity.sides import tree
from parity.sides.torch.internals import DispatchMode

# These operations read a tensor's values but return no tensor.
_READS = {"item", "tolist", "numpy", "__bool__", "__float__", "__int__", "__index__", "__setitem__"}


@contextmanager
def operators_called() -> Iterator[set[str]]:
    """Each operator's name, with those of its arguments that are numbers or strings."""
    called: set[str] = set()

    class Log(DispatchMode):
        def __torch_dispatch__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            given = (*args, *(kwargs or {}).values())
            called.add(f"{func}{[each for each in given if isinstance(each, int | float | str)]}")
            return func(*args, **(kwargs or {}))

    with Log().active():
        yield called


@contextmanager
def tensors_read() -> Iterator[dict[int, Tensor]]:
    """The tensors whose values are read, by `id`. Holding them stops an id being reused."""
    read: dict[int, Tensor] = {}

    class Log(TorchFunctionMode):
        def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
            result = func(*args, **(kwargs or {}))
            if tree.tensors(result) or getattr(func, "__name__", "") in _READS:
                read.update({id(t): t for t in tree.tensors((args, kwargs)).values()})
            return result

    with Log():
        yield read
