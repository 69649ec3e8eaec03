"""Compiles a side once for all of its weights, and never lets it slip back to eager."""

import itertools
import types
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from parity.candidates.building import kept_for, wrap_forward
from parity.core.errors import SpecError, unknown_name
from parity.sides.torch.compiler_cache import use_persistent_cache
from parity.sides.torch.context import Context
from parity.sides.torch.internals import always_compiled

_serial = itertools.count()


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _compiled_call(options: Any) -> Callable[..., Any]:
    # Minifiers are registered as back ends too, and write and run scripts.
    known = [n for n in torch.compiler.list_backends(exclude_tags=()) if "minifier" not in n]
    if options.backend not in known:
        listed = [name for name in known if not name.endswith("TESTING_ONLY")]
        raise SpecError.at("candidate.backend", unknown_name("back end", options.backend, listed))
    # torch keeps graphs, and which axes have varied, by code object and name. With its own, a
    # side is compiled the same way whatever ran before it, and the caller's graphs are left alone.
    code = _call.__code__.replace(co_name=f"candidate_{next(_serial)}")
    return torch.compile(
        types.FunctionType(code, globals()),
        backend=options.backend,
        mode=None if options.mode == "default" else options.mode,
        dynamic=options.dynamic,
        fullgraph=options.fullgraph,
    )


def build(module: nn.Module, context: Context) -> nn.Module:
    use_persistent_cache()
    kept = kept_for(context)
    if "call" not in kept:
        kept["call"] = _compiled_call(context.options)
    compiled = kept["call"]

    def run(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with always_compiled():
            return compiled(forward, *args, **kwargs)

    return wrap_forward(module, run)
