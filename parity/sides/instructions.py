"""Records which Python bytecode a side ran. A list of operators would miss a branch that picks
another constant, or a kernel that torch cannot see."""

import dis
import gc
import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

_RUNTIMES = {"parity", "torch", "triton", "numpy", "jax", "jaxlib", *sys.stdlib_module_names}
# A branch that only casts, or asks for a dtype, computes the same in every dtype.
_CASTS = frozenset(
    {"torch", "tl", "np", "numpy", "to", "type_as", "astype", "contiguous", "itemsize"}
    | {"element_size", "float", "double", "half", "bfloat16", "float16", "float32", "float64"}
)
# An interpreted kernel is called for each block, and tracing makes it ten times slower.
_MOST_CALLS = 64


def is_users(frame: FrameType) -> bool:
    """Not the code of torch, Python or parity, whose paths depend on what else has happened."""
    package = str(frame.f_globals.get("__name__")).partition(".")[0]
    return package not in _RUNTIMES and not package.startswith("namedtuple_")


@contextmanager
def without_collection() -> Iterator[None]:
    """A garbage collection runs finalisers and libraries' callbacks, at no fixed point."""
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


@contextmanager
def profiled(on_event: Callable[[FrameType, str, Any], object]) -> Iterator[None]:
    """Calls `on_event` for each function call and return in the block."""
    before = sys.getprofile()
    sys.setprofile(on_event)
    try:
        yield
    finally:
        sys.setprofile(before)


@lru_cache(maxsize=4096)
def _significant(code: CodeType, file: str) -> dict[int, str]:
    """By offset, the instructions that compute, or that load a number or a name."""
    found = {}
    for each in dis.get_instructions(code):
        value, kind = each.argval, each.opname
        if kind in ("LOAD_CONST", "RETURN_CONST", "LOAD_SMALL_INT"):
            significant = isinstance(value, int | float | str)
        elif kind.startswith("LOAD_"):
            significant = isinstance(value, str) and value not in _CASTS and "dtype" not in value
        else:
            significant = kind.startswith(("BINARY_OP", "UNARY_NEGATIVE"))
        if significant:
            # A local variable is loaded once more to be cast, so only its name counts.
            local = "local " if kind.startswith("LOAD_FAST") else ""
            found[each.offset] = f"{local}{file} {code.co_qualname} {each.argrepr or kind}"
    return found


@contextmanager
def noting_instructions() -> Iterator[list[str]]:
    """Yields a sorted list that is filled on exit. Under a debugger it stays empty."""
    noted: list[str] = []
    if sys.gettrace():
        yield noted
        return
    offsets: dict[tuple[CodeType, str], set[int]] = defaultdict(set)
    calls: Counter[int] = Counter()

    def on_call(frame: FrameType, event: str, argument: object) -> Any:
        code = frame.f_code
        if calls[id(code)] >= _MOST_CALLS:
            return None
        calls[id(code)] += 1 if (wanted := is_users(frame)) else _MOST_CALLS
        if not wanted:
            return None
        frame.f_trace_opcodes, frame.f_trace_lines = True, False
        ran = offsets[code, code.co_filename]

        def on_instruction(frame: FrameType, event: str, argument: object) -> Any:
            ran.add(frame.f_lasti)
            return on_instruction

        return on_instruction

    sys._getframe().f_trace_opcodes = True  # Python 3.12 otherwise reports no instructions.
    with without_collection():
        sys.settrace(on_call)
        try:
            yield noted
        finally:
            sys.settrace(None)
    texts = [_significant(*code).get(offset, "") for code, ran in offsets.items() for offset in ran]
    local = {text for text in texts if text.startswith("local ")}
    noted += sorted([*local, *(text for text in texts if text and text not in local)])
