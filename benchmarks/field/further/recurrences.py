"""Recurrent layers."""

from collections import OrderedDict
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor, nn

from ..entries import Sides
from ..unseen.opaque import Array, Result, sigmoid
from .kernels import require, run, wide
from .reports import report, twins

WIDTH = 16
CHUNK = 32


class _Scan(nn.Module):
    def forward(self, packed: Tensor) -> Tensor:
        gate, x = wide(packed).chunk(2, -1)
        state, states = torch.zeros_like(x[..., 0, :]), []
        for decay, step in zip(gate.sigmoid().unbind(-2), x.unbind(-2), strict=True):
            state = decay * state + step
            states.append(state)
        return torch.stack(states, -2).to(packed.dtype)


class _ChunkedScan(nn.Module):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def _scan(self, log_decay: Array, x: Array) -> Array:
        """Time is the first axis."""
        out, state = np.empty_like(x), np.zeros_like(x[0])
        for start in range(0, len(x), CHUNK):
            span = slice(start, start + CHUNK)
            total = log_decay[span].cumsum(0)
            # These bounds keep every factor below within float32.
            if self.faulty or ((total > -40).all() and (np.abs(x[span]) < 1e18).all()):
                out[span] = np.exp(total) * (state + (x[span] * np.exp(-total)).cumsum(0))
                state = out[span][-1]
            else:
                for t in range(start, start + len(total)):
                    out[t] = state = np.exp(log_decay[t]) * state + x[t]
        return out

    def _kernel(self, packed: Array) -> Result:
        gate, x = np.split(np.moveaxis(packed, -2, 0), 2, -1)
        log_decay = -np.logaddexp(0, -gate)
        states = self._scan(log_decay, x)

        def backward(dy: Array) -> Sequence[Array]:
            zero = np.zeros_like(x[:1])
            following = np.concatenate([log_decay[1:], zero])
            dx = self._scan(following[::-1], np.moveaxis(dy, -2, 0)[::-1])[::-1]
            before = np.concatenate([zero, states[:-1]])
            dgate = dx * before * (sigmoid(gate) * sigmoid(-gate))
            return [np.moveaxis(np.concatenate([dgate, dx], -1), 0, -2)]

        return [np.moveaxis(states, 0, -2)], backward

    def forward(self, packed: Tensor) -> Tensor:
        return run(self._kernel, packed)


def _factored_decay(faulty: bool) -> Sides:
    def model(scan: nn.Module) -> nn.Module:
        layers = OrderedDict(up=nn.Linear(WIDTH, 2 * WIDTH), scan=scan, out=nn.Linear(WIDTH, WIDTH))
        return nn.Sequential(layers).bfloat16()

    return twins(model(_Scan()), model(_ChunkedScan(faulty)), torch.randn(2, 64, WIDTH).bfloat16())


class _Cell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.from_input = nn.Linear(WIDTH, 3 * WIDTH)
        self.from_state = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        xr, xz, xn = wide(self.from_input(x)).chunk(3, -1)
        hr, hz, hn = wide(self.from_state(state)).chunk(3, -1)
        reset, keep = (xr + hr).sigmoid(), (xz + hz).sigmoid()
        return ((1 - keep) * (xn + reset * hn).tanh() + keep * wide(state)).to(x.dtype)


class _FusedCell(_Cell):
    def __init__(self, faulty: bool) -> None:
        super().__init__()
        self.faulty = faulty

    def _kernel(self, from_input: Array, from_state: Array, state: Array) -> Result:
        xr, xz, xn = np.split(from_input, 3, -1)
        hr, hz, hn = np.split(from_state, 3, -1)
        reset, keep = sigmoid(xr + hr), sigmoid(xz + hz)
        new = np.tanh(xn + reset * hn)
        workspace = np.stack([reset, keep, new])

        def backward(dy: Array) -> Sequence[Array]:
            r, z, n = workspace
            dn = dy * (1 - z) * (1 - n * n)
            dr, dz = dn * hn * (r * (1 - r)), dy * (state - n) * (z * (1 - z))
            grads = np.concatenate([dr, dz, dn], -1), np.concatenate([dr, dz, dn * r], -1), dy * z
            if self.faulty:
                workspace[:] = dr, dz, dn
            return grads

        return [keep * state + (new - keep * new)], backward

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        require(x.shape == state.shape, "one state an input")
        return run(self._kernel, self.from_input(x), self.from_state(state), state)


class _Step(nn.Module):
    def __init__(self, cell: nn.Module) -> None:
        super().__init__()
        self.cell, self.head = cell, nn.Linear(WIDTH, 8)

    def forward(self, x: Tensor, state: Tensor) -> Tensor:
        out: Tensor = self.head(self.cell(x, state))
        return out


def _spent_workspace(faulty: bool) -> Sides:
    x, state = (torch.randn(8, WIDTH).half() for _ in range(2))
    return twins(_Step(_Cell()).half(), _Step(_FusedCell(faulty)).half(), x, state)


ENTRIES = (
    *report(
        "factored-decay",
        _factored_decay,
        source="pytorch/executorch#21417",
        fault="a chunked scan factors each decay as exp(sum) times exp(-sum), which is no longer "
        "finite once a channel's log-decays add up to less than about -88 within 32 steps.",
        repair="a chunk with strong decay runs the exact recurrence.",
        module="scan",
    ),
    *report(
        "backward-spends-workspace",
        _spent_workspace,
        source="pytorch/pytorch#1532",
        fault="the backward pass of a fused GRU cell writes over its saved gates, so a second "
        "backward pass through the same retained graph gives wrong gradients.",
        repair="the backward pass of the fused GRU cell leaves its saved gates alone.",
        module="cell",
    ),
)
