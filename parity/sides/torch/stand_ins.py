"""Cheap replacements for the parts of a model that a probe need not run."""

import math
import types
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from parity.sides import tree
from parity.sides.torch.internals import CALL_OVERRIDE, empty_module
from parity.sides.torch.observers.blocks import Argument, tensors_given

# Rows of a small embedding, besides those of the case's own tokens.
_SPARE_ROWS = 512


def _become(module: nn.Module, forward: Any) -> None:
    """It keeps its class and its settings, which the module around it may read."""
    empty_module(module)
    vars(module).pop(CALL_OVERRIDE, None)
    module.forward = types.MethodType(forward, module)


def skip_block(block: nn.Module, outline: Any, added: Tensor | None) -> None:
    """The block only adds these values, repeated to fit. They are its `bias`, so a probe that
    makes activations small makes them small too."""
    _become(block, _skipped)
    vars(block)["outline"] = outline
    block.register_parameter(
        "bias", None if added is None else nn.Parameter(added.flatten(), False)
    )


def _skipped(block: Any, *args: Any, **kwargs: Any) -> Any:
    given = tensors_given(args, kwargs)
    if block.bias is not None:
        name, x = next(iter(given.items()))
        added = block.bias.repeat(math.ceil(x.numel() / len(block.bias)))[: x.numel()]
        given[name] = x + added.view(x.shape).to(x.dtype)
    return tree.map_leaves(
        lambda _, leaf: given[leaf] if isinstance(leaf, Argument) else leaf, block.outline
    )


class _Reached(BaseException):
    """Not an `Exception`, which the model's own code might catch."""


def stop_at(model: nn.Module, head: nn.Module, output: str) -> None:
    """The model returns, under the name `output`, what it would give to its head."""
    _become(head, _stop)
    vars(model)["stopped_output"] = output
    model.forward = types.MethodType(_until_stopped, model)


def _stop(head: nn.Module, *args: Any, **kwargs: Any) -> Any:
    raise _Reached(next(iter(tensors_given(args, kwargs).values())))


def _until_stopped(model: Any, *args: Any, **kwargs: Any) -> Any:
    try:
        return type(model).forward(model, *args, **kwargs)
    except _Reached as reached:
        return {model.stopped_output: reached.args[0]}


def shrink_embedding(table: nn.Embedding, used: Tensor) -> None:
    """The `used` ids keep their rows, and all the others share a few."""
    weight, count = table.weight.detach(), table.num_embeddings
    spare = torch.arange(0, count, max(1, count // _SPARE_ROWS))
    kept = torch.cat([used.cpu()[(used >= 0).cpu() & (used < count).cpu()], spare]).unique()
    rows = torch.arange(count) % len(kept)
    rows[kept] = torch.arange(len(kept))
    trained = table.weight.requires_grad
    _become(table, _looked_up)
    table.weight = nn.Parameter(weight[kept.to(weight.device)], trained)
    table.register_buffer("rows", rows.to(weight.device))


def _looked_up(table: Any, input: Tensor) -> Tensor:
    return functional.embedding(table.rows[input], table.weight)
