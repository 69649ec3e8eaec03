"""Optimisers, sound and faulty, and a model for them to train."""

import numpy
import torch
import torch.distributed as dist
from torch import nn


class Regression(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 4))

    def forward(self, x):
        return {"loss": self.layers(x).square().mean()}


def model(config, inputs):
    return Regression(), (torch.randn(16, 8),)


class Kernel(torch.optim.Optimizer):
    """AdamW as a fused kernel has it: outside torch, and with its settings in float32."""

    def __init__(self, params, lr, decay=0.01, stored=1.0, eps_inside=False):
        super().__init__(params, {"lr": lr})
        self.decay, self.stored, self.eps_inside = decay, stored, eps_inside

    def step(self):
        first, second = float(numpy.float32(0.9)), float(numpy.float32(0.999))
        for weight in self.param_groups[0]["params"]:
            state, lr = self.state[weight], self.param_groups[0]["lr"]
            count = state["step"] = state.get("step", 0) + 1
            w, g = weight.detach().numpy(), weight.grad.numpy()
            m, v = (
                state.setdefault(name, torch.zeros_like(weight)).numpy()
                for name in ("exp_avg", "exp_avg_sq")
            )
            m[:] = first * m + (1 - first) * g * self.stored
            v[:] = second * v + (1 - second) * g * g
            variance = v / (1 - 0.999**count)
            spread = (variance + 1e-8) ** 0.5 if self.eps_inside else variance**0.5 + 1e-8
            w -= lr * (m / self.stored / (1 - 0.9**count) / spread + self.decay * w)


def kernel(params, lr):
    return Kernel(params, lr)


def without_decay(params, lr):
    return Kernel(params, lr, decay=0.0)


def epsilon_inside_the_root(params, lr):
    return Kernel(params, lr, eps_inside=True)


def doubled_state(params, lr):
    """Its updates are right, but a checkpoint of it would be wrong in torch's AdamW."""
    return Kernel(params, lr, stored=2.0)


def _clipped(params, norm):
    optimizer = torch.optim.SGD(params, lr=0.1, momentum=0.9)

    def clip(*_):
        for weight, size in zip(params, norm([each.grad for each in params]), strict=True):
            weight.grad.mul_((0.01 / size).clamp(max=1))

    optimizer.register_step_pre_hook(clip)
    return optimizer


def clipped(params):
    return _clipped(params, lambda grads: [torch.nn.utils.get_total_norm(grads)] * len(grads))


def clipped_one_by_one(params):
    return _clipped(params, lambda grads: [each.norm() for each in grads])


def _shard_norm(grads, reduced):
    squares = sum(each.to_local().square().sum() for each in grads)
    if reduced:
        dist.all_reduce(squares)
    return [squares.sqrt()] * len(grads)


def clipped_over_ranks(params):
    return _clipped(params, lambda grads: _shard_norm(grads, True))


def clipped_on_one_shard(params):
    return _clipped(params, lambda grads: _shard_norm(grads, False))


def no_optimizer(params):
    return params
