"""The linear recurrence h[t] = decay[t] * h[t - 1] + x[t]."""

from functools import partial

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .opaque import Array, Result, launch
from .recipes import BF16, FP32, Recipe, Variant, Workload, fault, sound
from .transformer import WIDTH, RMSNorm, linear

CHUNK = 16


class CausalConv(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(0.5 * torch.randn(WIDTH, 1, 4))
        self.bias = nn.Parameter(0.1 * torch.randn(WIDTH))

    def forward(self, x: Tensor) -> Tensor:
        return F.conv1d(F.pad(x.mT, (3, 0)), self.weight, self.bias, groups=WIDTH).mT


class Scan(nn.Module):
    def forward(self, decay: Tensor, x: Tensor) -> Tensor:
        state = torch.zeros_like(x[:, 0])
        states = []
        for step_decay, step in zip(decay.unbind(1), x.unbind(1), strict=True):
            state = step_decay * state + step
            states.append(state)
        return torch.stack(states, 1)


class RecurrentBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.norm = RMSNorm()
        self.project = linear(WIDTH, 3 * WIDTH)
        self.conv, self.scan = CausalConv(), Scan()
        self.out = linear(WIDTH, WIDTH)

    def forward(self, x: Tensor) -> Tensor:
        value, forget, gate = self.project(self.norm(x)).chunk(3, -1)
        decay = torch.sigmoid(forget + 2)
        states = self.scan(decay, (1 - decay) * self.conv(value))
        branch: Tensor = self.out(states * F.silu(gate))
        return x + branch


class RecurrentModel(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(*(RecurrentBlock() for _ in range(depth)))
        self.norm = RMSNorm()

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.norm(self.layers(x))
        return out


def recurrent(depth: int) -> Workload:
    return Workload(RecurrentModel(depth), (torch.randn(2, 72, WIDTH),))


class DoublingScan(nn.Module):
    """Scans each chunk in logarithmic depth, and carries the state between chunks."""

    def __init__(self, _old: Scan, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def forward(self, decay: Tensor, x: Tensor) -> Tensor:
        carry = torch.zeros_like(x[:, :1])
        chunks = []
        for start in range(0, x.shape[1], CHUNK):
            product, local = decay[:, start : start + CHUNK], x[:, start : start + CHUNK]
            stride = 1
            while stride < local.shape[1]:
                padding = (0, 0, stride, 0)
                local = local + product * F.pad(local[:, :-stride], padding)
                product = product * F.pad(product[:, :-stride], padding, value=1.0)
                stride *= 2
            chunks.append(local + product * carry)
            forgets = self.variant.flaw == "scan-carry-spans-one-chunk"
            carry = (local if forgets else chunks[-1])[:, -1:]
        return torch.cat(chunks, 1)


class ScanKernel(nn.Module):
    def __init__(self, _old: Scan, variant: Variant) -> None:
        super().__init__()
        self.variant = variant

    def kernel(self, decay: Array, x: Array) -> Result:
        length = x.shape[1]
        states = np.zeros((len(x), length + 1, x.shape[2]), np.float32)
        for t in range(length):
            states[:, t + 1] = decay[:, t] * states[:, t] + x[:, t]

        def backward(grad: Array) -> tuple[Array, Array]:
            dx, carry = np.zeros_like(x), np.zeros_like(x[:, 0])
            for t in reversed(range(length)):
                dx[:, t] = grad[:, t] + carry
                carry = decay[:, t] * dx[:, t]
                if t == 64 and self.variant.flaw == "scan-backward-stops-at-block-edge":
                    carry[:] = 0
            return dx * states[:, :-1], dx

        return (states[:, 1:],), backward

    def forward(self, decay: Tensor, x: Tensor) -> Tensor:
        return launch(self.kernel, self.variant.dtype, decay, x)[0]


ENTRIES = (
    fault(
        "scan-carry-spans-one-chunk",
        "One layer hands on each chunk's local state, without what that chunk inherited.",
        Recipe(partial(recurrent, 5), Scan, DoublingScan),
        FP32,
        "layers.3.scan",
    ),
    fault(
        "scan-backward-stops-at-block-edge",
        "One layer's reverse scan carries nothing from its last 8 steps to its first 64.",
        Recipe(partial(recurrent, 6), Scan, ScanKernel),
        BF16,
        "layers.2.scan",
    ),
    sound(
        "chunked-doubling-scan",
        "The recurrence as a parallel scan within chunks.",
        Recipe(partial(recurrent, 5), Scan, DoublingScan),
        FP32,
    ),
    sound(
        "scan-kernel",
        "A scan kernel that keeps its state in float32, in all six layers.",
        Recipe(partial(recurrent, 6), Scan, ScanKernel),
        BF16,
    ),
)
