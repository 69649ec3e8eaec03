"""A pass with none of the engine's own work in it, for measuring."""

from collections.abc import Callable

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.runners.torch.instance import named_outputs, upstream_gradient
from parity.runners.torch.runner import Side


def wants_backward(pair: Pair) -> bool:
    """Backward is measured too, unless the checks include forward and leave it out."""
    return pair.grad and ("backward" in pair.checks or "forward" not in pair.checks)


def bare_pass(pair: Pair, side: Side, *, backward: bool) -> Callable[[], None]:
    """A function that makes one pass. Inputs and upstream gradients are made beforehand."""
    instance = side.given
    ready, leaves = instance.prepared(pair.example, grad=backward)
    trained = [*leaves.values(), *(t for t in instance.tensors.values() if t.requires_grad)]
    upstream: dict[str, Tensor] = {}

    def run() -> None:
        with torch.set_grad_enabled(backward):
            outputs = named_outputs(ready.select(instance.module(*ready.args, **ready.kwargs)))
        live = {n: t for n, t in outputs.items() if isinstance(t, Tensor) and t.requires_grad}
        if backward and live:
            for name in live.keys() - upstream.keys():
                upstream[name] = upstream_gradient(name, live[name], ready, side.seed, side.dtype)
            torch.autograd.backward(list(live.values()), [upstream[name] for name in live])
            for tensor in trained:
                tensor.grad = None

    with instance.blamed("warm-up"):
        run()
    return run
