"""A whole run of the executor as one module, and the small network that it trains."""

import copy
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.comparison.model import Model
from parity.models.overlapped_io import Config, Inputs, Schedule
from parity.models.overlapped_io.executor import HOST, Executor
from parity.models.overlapped_io.markers import overlap_input, overlap_output
from parity.models.overlapped_io.overlapped import OverlappedExecutor
from parity.sides import tree
from parity.sides.example import Example
from parity.sides.torch.context import Context
from parity.spec.resolve import resolve_config


class Network(nn.Module):
    """poptorch's test model: a sum of matmuls over two inputs. This one has a class per feature,
    because with poptorch's single class the loss and all gradients are zero."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.config = config
        shape = (config.pairs, config.width, config.width)
        # Logits of unit size, so that the softmax is not saturated.
        scale = (2 * config.pairs * config.width) ** -0.5
        self.first = nn.Parameter(torch.randn(shape) * scale)
        self.second = nn.Parameter(torch.randn(shape) * scale)

    def forward(self, features: tuple[Tensor, Tensor], labels: Tensor) -> dict[str, Tensor]:
        (left, right), labels = overlap_input((features, labels), self.config.input_overlap)
        logits = (left @ self.first + right @ self.second).sum(0)
        outputs = {"logits": logits, "loss": F.cross_entropy(logits, labels)}
        return overlap_output(outputs, self.config.output_overlap)


class Run(nn.Module):
    """Runs an executor on a copy of the network, so that each call starts from the same weights."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.network: nn.Module = Network(config)
        self.schedule: Schedule = config
        self.executor: Callable[[nn.Module, Schedule], Executor] = Executor

    def forward(self, features: tuple[Tensor, Tensor], labels: Tensor) -> dict[str, Any]:
        network = copy.deepcopy(self.network).requires_grad_()
        on_host = tree.map_tensors(lambda _, tensor: tensor.to(HOST), (features, labels))
        outputs = self.executor(network, self.schedule)(*on_host)
        weights = {name: weight.detach() for name, weight in network.named_parameters()}
        return {**outputs, "weights": weights}


class OverlappedIOModel(Model):
    def module(self, overrides: Mapping[str, Any]) -> nn.Module:
        return Run(resolve_config(self.case.family, self.case.spec, overrides, "config"))

    def example(self, inputs: Inputs) -> Example:
        config: Config = self.case.config
        rows = inputs.batch * config.micro_batches
        features = (torch.randn(rows, config.width), torch.randn(rows, config.width))
        return Example(
            args=(features, torch.randint(config.width, (rows,))),
            names=("features", "labels"),
            data=("features.0", "features.1"),
        )


def overlapped(module: Run, context: Context) -> nn.Module:
    module.executor = partial(OverlappedExecutor, buffers=context.options.buffers)
    return module
