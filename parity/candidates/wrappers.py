"""Candidates that change the module in place, so its layers keep their names for diagnosis."""

import itertools
import types
from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from parity.candidates.building import kept_for, put_tensors, require, take_tensors, wrap_forward
from parity.core.errors import Refusal, SpecError, unknown_name
from parity.sides.torch.compiler_cache import use_persistent_cache
from parity.sides.torch.compilers import call_compiled
from parity.sides.torch.context import Context

_serial = itertools.count()


def _matching(
    patterns: list[str], labelled: list[tuple[str, nn.Module]], field: str
) -> list[nn.Module]:
    """The layers whose label matches a glob. Raises for a glob that matches none."""
    for pattern in patterns:
        if not any(fnmatchcase(label, pattern) for label, _ in labelled):
            known = {label for label, _ in labelled if label}
            raise SpecError.at(field, unknown_name("layer", pattern, known))
    return [layer for label, layer in labelled if any(fnmatchcase(label, p) for p in patterns)]


def with_autocast(module: nn.Module, context: Context) -> nn.Module:
    """The case runs in 16 bits, so the rounded weights and inputs go back to float32 here."""
    if context.dtype == torch.float64:
        return module
    dtype = getattr(torch, context.options.dtype)
    return wrap_forward(module.float(), partial(_mixed, context.device.type, dtype))


def _mixed(
    device: str, dtype: torch.dtype, forward: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    outline, tensors = take_tensors((args, kwargs))
    args, kwargs = put_tensors(outline, [t.float() if t.dtype == dtype else t for t in tensors])
    with torch.profiler.record_function("autocast"), torch.autocast(device, dtype):
        return forward(*args, **kwargs)


def with_checkpoints(module: nn.Module, context: Context) -> nn.Module:
    """Wraps layers itself, since transformers' own switch does nothing in eval mode."""
    labels = [(label, m) for n, m in module.named_modules() for label in (n, type(m).__name__)]
    layers = _matching(context.options.modules, labels, "candidate.modules")
    layers = layers or list(_stacked(module)) or [module]
    for layer in dict.fromkeys(layers):
        wrap_forward(layer, partial(_recomputed, context.options))
    return module


def _stacked(module: nn.Module) -> Iterator[nn.Module]:
    """The members of the outermost lists of layers."""
    for child in module.children():
        in_stack = isinstance(module, nn.ModuleList | nn.Sequential)
        if not in_stack or isinstance(child, nn.ModuleList | nn.ModuleDict):
            yield from _stacked(child)
        # A layer with no weights saves nothing, and may work in place, which cannot be repeated.
        elif next(child.parameters(), None) is not None:
            yield child


def _recomputed(options: Any, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    # The reentrant variant follows only the tensors that are passed and returned directly.
    arguments, inputs = take_tensors((args, kwargs))
    outline = None

    def flat(*tensors: Tensor) -> tuple[Tensor, ...]:
        nonlocal outline
        positional, named = put_tensors(arguments, tensors)
        outline, outputs = take_tensors(forward(*positional, **named))
        return tuple(outputs)

    with torch.profiler.record_function("checkpoint"):
        outputs = checkpoint(
            flat,
            *inputs,
            use_reentrant=options.reentrant,
            preserve_rng_state=options.preserve_rng_state,
        )
    return put_tensors(outline, outputs)


def _call(forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def compiled(module: nn.Module, context: Context) -> nn.Module:
    """Compiled once, however many sets of weights the side is built with."""
    use_persistent_cache()
    options, kept = context.options, kept_for(context)
    # Minifiers are registered as back ends too, and write and run scripts.
    known = [n for n in torch.compiler.list_backends(exclude_tags=()) if "minifier" not in n]
    if options.backend not in known:
        listed = [name for name in known if not name.endswith("TESTING_ONLY")]
        raise SpecError.at("candidate.backend", unknown_name("back end", options.backend, listed))
    if "call" not in kept:
        # torch caches graphs, and which axes have varied, by code object and name. A new one keeps
        # this side independent of earlier compilations, and leaves the caller's graphs alone.
        code = _call.__code__.replace(co_name=f"candidate_{next(_serial)}")
        settings = options.model_dump(exclude_defaults=True)
        kept["call"] = torch.compile(types.FunctionType(code, globals()), **settings)
    call = kept["call"]
    return wrap_forward(module, lambda *args, **kwargs: call_compiled(call, *args, **kwargs))


def in_int8(module: nn.Module, context: Context) -> nn.Module:
    require("int8", "optimum.quanto")
    from optimum.quanto import freeze, qint8, quantize

    # quanto replaces a layer inside its parent, so a model that is one layer needs a parent too.
    holder = nn.ModuleDict({"model": module})
    # Not subclasses: they compute something else, or their owner reads their weight directly.
    layers = [
        (name, layer)
        for name, layer in module.named_modules()
        if type(layer) in (nn.Linear, nn.Conv2d) or _is_transposed_linear(layer)
    ]
    excluded = _matching(context.options.exclude, layers, "candidate.exclude")
    chosen = {f"model.{name}".rstrip("."): each for name, each in layers if each not in excluded}
    if not chosen:
        raise Refusal("the model has no Linear or Conv2d layer left to quantise")
    for name, layer in chosen.items():
        if _is_transposed_linear(layer):
            holder.set_submodule(name, _as_linear(layer))
    quantize(holder, weights=qint8, include=list(chosen))
    freeze(holder)
    return holder["model"]


def _is_transposed_linear(layer: nn.Module) -> bool:
    """GPT-2's projections, which a quantiser would pass over."""
    return type(layer).__name__ == "Conv1D" and type(layer).__module__.startswith("transformers.")


def _as_linear(layer: Any) -> nn.Linear:
    inputs, outputs = layer.weight.shape
    linear = nn.Linear(inputs, outputs, device="meta")
    linear.weight, linear.bias = nn.Parameter(layer.weight.detach().T.contiguous()), layer.bias
    return linear
