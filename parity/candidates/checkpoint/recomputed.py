"""Wraps layers itself, since transformers' own switch does nothing in eval mode."""

from collections.abc import Callable, Iterator
from fnmatch import fnmatchcase
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from parity.candidates.building import put_tensors, take_tensors, wrap_forward
from parity.core.errors import SpecError, unknown_name
from parity.sides.torch.context import Context


def build(module: nn.Module, context: Context) -> nn.Module:
    patterns = context.options.modules
    layers = _matching(module, patterns) if patterns else list(_stacked(module)) or [module]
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


def _matching(module: nn.Module, patterns: list[str]) -> list[nn.Module]:
    labels = [
        (label, m) for name, m in module.named_modules() for label in (name, type(m).__name__)
    ]
    found = []
    for pattern in patterns:
        matches = [layer for label, layer in labels if fnmatchcase(label, pattern)]
        if not matches:
            known = {label for label, _ in labels if label}
            raise SpecError.at("candidate.modules", unknown_name("module", pattern, known))
        found += matches
    return found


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
