"""Calls torch's compiler and exporters so that they trace all of the code, and nothing of ours."""

import logging
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from parity.sides.torch import internals


def call_compiled(compiled: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Raises where `torch.compile` would fall back to eager."""
    with internals.always_compiled():
        return compiled(*args, **kwargs)


def has_compiled_part(module: nn.Module) -> bool:
    return any(map(internals.is_compiled, module.modules()))


def outside_modes(function: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that cannot run under a dispatch mode, such as the one for float64."""
    return internals.without_modes()(function)


@contextmanager
def exporting(*, ones_are_dynamic: bool = False) -> Iterator[None]:
    """Outside any dispatch mode, and with the exporters' warnings and logs silenced."""
    with ExitStack() as stack:
        stack.enter_context(internals.without_modes())
        stack.enter_context(torch.enable_grad())
        stack.enter_context(warnings.catch_warnings(action="ignore"))
        stack.callback(logging.disable, logging.root.manager.disable)
        logging.disable(logging.ERROR)
        # Tracing draws no random numbers, but an exporter that runs the model does.
        stack.enter_context(torch.random.fork_rng(devices=[]))
        if ones_are_dynamic:
            stack.enter_context(internals.exporting_ones_as_dynamic(True))
        yield


@contextmanager
def with_tensors(module: nn.Module, by_id: Mapping[int, Tensor]) -> Iterator[None]:
    """Swaps parameters and buffers as `functional_call` does, which TorchScript cannot trace."""
    tables = [table for part in module.modules() for table in internals.tensor_registers(part)]
    before = [dict(table) for table in tables]
    try:
        for table in tables:
            table.update({name: by_id.get(id(old), old) for name, old in table.items()})
        yield
    finally:
        for table, old in zip(tables, before, strict=True):
            table.update(old)
