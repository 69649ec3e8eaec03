"""What GPU code does and CPU code rarely does: a sound and a faulty case of each habit."""

import copy
from collections.abc import Iterator
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import parity
from benchmarks.gpu.kernels import Judge, compare


def positions_in_a_table(offset: int, device: str) -> parity.Report:
    """The search raises positions, and cannot see their bound behind an addition."""

    class Positions(nn.Embedding):
        def forward(self, x: Tensor, position_ids: Tensor) -> Tensor:
            return x + super().forward(position_ids + 2)

    class Indexed(nn.Embedding):
        def forward(self, x: Tensor, position_ids: Tensor) -> Tensor:
            return x + self.weight[position_ids + offset]

    table = torch.randn(66, 16, device=device)
    sides = (kind.from_pretrained(table.clone(), freeze=False) for kind in (Positions, Indexed))
    args = torch.randn(2, 12, 16, device=device), torch.arange(12, device=device).repeat(2, 1)
    return parity.compare(*sides, args, diagnose=False)


def atomic_sums(factor: float, device: str) -> parity.Report:
    def buckets(x: Tensor) -> Tensor:
        return torch.arange(x.shape[1], device=x.device) % 4

    def plain(x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 4).index_add(1, buckets(x), x)

    def scattered(x: Tensor) -> Tensor:
        return x.new_zeros(len(x), 4).scatter_add(1, buckets(x).expand_as(x), x) * factor

    return compare(plain, scattered, [(8, 2048)], torch.float32, device)


def no_float64_on_the_device(factor: float, device: str) -> parity.Report:
    def plain(x: Tensor) -> Tensor:
        if x.dtype == torch.float64 and not x.is_cpu:
            raise NotImplementedError("\"silu\" not implemented for 'Double'")
        return F.silu(x)

    report = compare(plain, lambda x: x * x.sigmoid() * factor, [(8, 32)], torch.float32, device)
    assert report.verdict != "pass" or report.cases[0].coverage.logic, "It had no oracle."
    return report


def _oracle_too_large(factor: float, device: str) -> parity.Report:
    def plain(x: Tensor) -> Tensor:
        if x.dtype == torch.float64 and not x.is_cpu:
            x.new_empty(2**37)
        return F.silu(x)

    return compare(plain, lambda x: x * x.sigmoid() * factor, [(8, 32)], torch.float32, device)


def _graph_trees(approximate: str, device: str) -> parity.Report:
    """Each call overwrites the results and the gradients of the one before."""
    plain = nn.Sequential(nn.Linear(64, 128), nn.GELU(), nn.Linear(128, 64)).to(device)
    other = copy.deepcopy(plain)
    other[1].approximate = approximate
    compiled = torch.compile(other, mode="reduce-overhead")
    return compare(plain, compiled, [(8, 64)], torch.float32, device, contract={"shapes": "fixed"})


def _captured_graph(factor: float, device: str) -> parity.Report:
    source, graph = torch.zeros(8, 32, device=device), torch.cuda.CUDAGraph()
    source.tanh() * factor  # Kernels must be loaded before the capture.
    with torch.cuda.graph(graph):
        target = source.tanh() * factor

    def replayed(x: Tensor) -> Tensor:
        source.copy_(x.detach())
        graph.replay()
        return target

    return compare(torch.tanh, replayed, [(8, 32)], torch.float32, device, checks="forward")


def _tf32_in_a_kernel(factor: float, device: str) -> parity.Report:
    from benchmarks.gpu.triton_habits import product

    class Product(torch.autograd.Function):
        @staticmethod
        def forward(context, a: Tensor, b: Tensor) -> Tensor:
            context.save_for_backward(a, b)
            return product(a, b)

        @staticmethod
        def backward(context, upstream: Tensor) -> tuple[Tensor, Tensor]:
            a, b = context.saved_tensors
            return product(upstream, b.T) * factor, product(a.T, upstream)

    shapes = [(24, 40), (40, 16)]
    return compare(torch.mm, Product.apply, shapes, torch.float32, device, contract={"tf32": True})


def _misread_dtype(reference, device: str) -> parity.Report:
    from benchmarks.gpu.triton_habits import silu_of_halves

    return compare(reference, silu_of_halves, [(8, 32)], torch.float16, device, checks="forward")


def _autotuned(reference, device: str) -> parity.Report:
    from benchmarks.gpu.triton_habits import sizes_tuned, tuned_silu

    report = compare(reference, tuned_silu, [(8, 32)], torch.float32, device, checks="forward")
    assert sizes_tuned() == 1, f"It was tuned for {sizes_tuned()} sizes."
    return report


def cases(device: str) -> Iterator[tuple[str, Judge, Judge]]:
    """Each habit's name, with its sound and its faulty form."""
    forms = {
        "indices": (positions_in_a_table, 2, 1),
        "atomics": (atomic_sums, 1, 1.001),
        "oracle-lacks-operator": (no_float64_on_the_device, 1, 1.001),
        "tf32-in-a-kernel": (_tf32_in_a_kernel, 1, 1.01),
        "misread-dtype": (_misread_dtype, F.silu, F.gelu),
        "autotuning": (_autotuned, F.silu, F.gelu),
    }
    if device != "cpu":
        forms["oracle-too-large"] = _oracle_too_large, 1, 1.001
    if device == "cuda":
        forms["graph-trees"] = _graph_trees, "none", "tanh"
        forms["captured-graph"] = _captured_graph, 1, 1.001
    for name, (judge, sound, faulty) in forms.items():
        yield f"habits/{name}", partial(judge, sound), partial(judge, faulty)
