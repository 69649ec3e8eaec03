"""Looks into a pass's autograd graph, and differentiates through it a second time."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import Unsupported
from parity.sides.torch.internals import is_custom_node


def _nodes(outputs: Iterable[Tensor]) -> Iterator[Any]:
    pending = [output.grad_fn for output in outputs if output.grad_fn]
    seen = set(pending)
    while pending:
        yield (node := pending.pop())
        for child, _ in node.next_functions:
            if child is not None and child not in seen:
                seen.add(child)
                pending.append(child)


def reaches_other_tensors(outputs: Iterable[Tensor], known: Iterable[Tensor]) -> bool:
    """Whether the graph holds a trainable tensor that is not among `known`."""
    known_ids = {id(tensor) for tensor in known}
    return any(
        hasattr(node, "variable") and id(node.variable) not in known_ids for node in _nodes(outputs)
    )


def input_gradients(
    outputs: Sequence[Tensor],
    upstream: Sequence[Tensor],
    leaves: Mapping[str, Tensor],
    *,
    required: bool,
) -> dict[str, Tensor]:
    """The gradients of `leaves`, to be differentiated again, as a gradient penalty does.

    A custom function whose backward is a kernel drops second-order terms without a word. So unless
    they are `required`, each kind of custom function must have left a new one in the graph.
    """
    if not (outputs and leaves):
        raise Unsupported("no input gets a gradient")
    # Same values. A loss's gradient depends on the output, and so must these.
    upstream = [u * (1 + (y - y.detach())) for y, u in zip(outputs, upstream, strict=True)]
    found = torch.autograd.grad(
        outputs, list(leaves.values()), upstream, create_graph=True, allow_unused=True
    )
    gradients = {n: g for n, g in zip(leaves, found, strict=True) if g is not None}
    forward = set(filter(is_custom_node, _nodes(outputs)))
    backward = set(filter(is_custom_node, _nodes(gradients.values()))) - forward
    if not required and len(set(map(type, backward))) < len(set(map(type, forward))):
        raise Unsupported(
            "a custom autograd function has no double backward of its own; "
            "name the probe to run it anyway"
        )
    return {name: gradient for name, gradient in gradients.items() if gradient.requires_grad}
