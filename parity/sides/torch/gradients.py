"""Collects a pass's weight gradients under the plain module's names, as each arrives.

Four runs' gradients of a large model fit in no memory. So each matrix's is condensed at once: its
rows are added up in groups, each with a random factor. That is linear and leaves out no element,
so a fault anywhere still shows, and is judged beside the rounding of the same sums.
"""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cache, partial

import torch
from torch import Tensor

from parity.sides.devices import generator
from parity.sides.memory import trim_heap
from parity.sides.result import dense_and_real
from parity.sides.torch.internals import untraced, without_modes
from parity.sides.torch.weights.links import Link, Piece, pull
from parity.sides.torch.weights.mapping import WeightMap
from parity.sides.torch.weights.storage import is_matrix

# A few blocks' gradients: trimming more often costs more page faults than it saves memory.
_TRIMMED_BYTES = 2**27


@cache
def _factors(group: int) -> list[float]:
    """They differ, so that rows which change places show. Their squares add up to about 1."""
    if group == 1:
        return [1.0]
    drawn = torch.rand(group, generator=generator(0, "rows"), dtype=torch.float32, device="cpu")
    return [float(factor) for factor in (drawn + 0.5) * group**-0.5]


@untraced()
def condensed(values: Tensor, group: int) -> Tensor:
    rows = values.flatten(0, -2)
    dtype = torch.promote_types(rows.dtype, torch.float32)
    total = rows.new_zeros(math.ceil(len(rows) / group), rows.shape[1], dtype=dtype)
    for number, (part, factor) in enumerate(zip(rows.split(len(total)), _factors(group))):  # noqa: B905
        total[: len(part)].add_(part, alpha=factor * (-1) ** number)
    return total


def take_gradient(tensor: Tensor) -> Tensor | None:
    gradient, tensor.grad = tensor.grad, None
    # A copy, since a CUDA graph writes its next gradient to the same memory.
    return None if gradient is None else dense_and_real(gradient.detach()).clone()


class WeightGradients:
    """Methods take the names that the side itself has for its tensors."""

    def __init__(self, weight_map: WeightMap, plain: Mapping[str, Tensor], group: int) -> None:
        """With a `group` of 1, gradients stay whole."""
        self._plain, self._group = plain, group
        self._links: dict[str, dict[str, list[Link]]] = defaultdict(dict)
        for link in weight_map.links:
            self._links[link.target.name].setdefault(link.source.name, []).append(link)
        #: By the plain module's names.
        self.found: dict[str, Tensor] = {}
        #: The side's tensors that got a gradient.
        self.reached: set[str] = set()

    def add(self, name: str, gradient: Tensor | None) -> None:
        if gradient is None:
            return
        self.reached.add(name)
        for source, links in self._links[name].items():
            part = pull(links, self._plain[source].shape, {name: gradient}, add=True)
            assert part is not None
            condense = self._group > 1 and is_matrix(part)
            self._keep(source, condensed(part, self._group) if condense else part)

    def is_unchanged(self, name: str, weight: Tensor) -> bool:
        """Whether it is one of the plain module's matrices as it stands, as the next two need."""
        links = [link for each in self._links[name].values() for link in each]
        source = links[0].source.name if links else ""
        whole = links == [Link(Piece(source), Piece(name))]
        return whole and self._plain[source].shape == weight.shape

    def add_product(self, name: str, upstream: Tensor, inputs: Tensor) -> None:
        """A linear layer's gradient, `upstream.T @ inputs`, which is never made whole."""
        self.reached.add(name)
        self._keep(next(iter(self._links[name])), condensed(upstream.T, self._group) @ inputs)

    def add_rows(self, name: str, indices: Tensor, rows: Tensor) -> None:
        """An embedding's gradient, which is zero outside these rows."""
        self.reached.add(name)
        source = next(iter(self._links[name]))
        kept = math.ceil(len(self._plain[source]) / self._group)
        factors = rows.new_tensor(_factors(self._group))
        factors[1::2] *= -1
        total = rows.new_zeros(kept, rows.shape[1])
        self._keep(
            source, total.index_add_(0, indices % kept, rows * factors[indices // kept, None])
        )

    def _keep(self, source: str, part: Tensor) -> None:
        self.found[source] = self.found[source] + part if source in self.found else part

    @contextmanager
    def taking(self, trained: Mapping[str, Tensor]) -> Iterator[None]:
        """Around a backward pass. Afterwards no tensor holds a gradient."""

        freed = 0

        @without_modes()
        def take(name: str, tensor: Tensor) -> None:
            nonlocal freed
            self.add(name, take_gradient(tensor))
            # glibc leaves a hole for each freed gradient, which the next one does not fit into.
            if (freed := freed + tensor.nbytes * tensor.is_cpu) > _TRIMMED_BYTES:
                freed = 0
                trim_heap()

        with ExitStack() as hooks:
            for name, tensor in trained.items() if self._group > 1 else ():
                if is_matrix(tensor):
                    hooks.enter_context(
                        tensor.register_post_accumulate_grad_hook(partial(take, name))
                    )
            yield
        for name, tensor in trained.items():
            self.add(name, take_gradient(tensor))
