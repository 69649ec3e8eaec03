"""A pass with none of the engine's own work in it, for measuring."""

from collections.abc import Callable

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.runners.inputs import private_inputs, upstream_gradient
from parity.runners.request import call_once
from parity.runners.result import named_outputs
from parity.runners.runner import Runner


def wants_backward(pair: Pair) -> bool:
    """Backward is measured too, unless the checks include forward and leave it out."""
    return pair.plan.grad and ("backward" in pair.plan.checks or "forward" not in pair.plan.checks)


def bare_pass(pair: Pair, runner: Runner, *, backward: bool) -> Callable[[], None]:
    """A function that makes one pass. Inputs and upstream gradients are made beforehand."""
    function = runner.function()
    inputs, leaves = private_inputs(pair.example.to(runner.device), grad=backward)
    trained = [*leaves.values(), *runner.instance().tensors.values()] if backward else []
    upstream: dict[str, Tensor] = {}

    def run() -> None:
        with torch.set_grad_enabled(backward):
            outputs = named_outputs(call_once(function, inputs))
        live = {n: t for n, t in outputs.items() if isinstance(t, Tensor) and t.requires_grad}
        if backward and live:
            for name in live.keys() - upstream.keys():
                upstream[name] = upstream_gradient(name, live[name], inputs, pair.seed, pair.dtype)
            torch.autograd.backward(list(live.values()), [upstream[name] for name in live])
            for tensor in trained:
                tensor.grad = None

    with runner.running("warm-up"):
        run()
    return run
