"""An explicit mapping between the plain module's tensors and an implementation's.

An implementation whose parameters differ from the plain module's lists `Link`s in an attribute
called `weight_links`, on itself or on any submodule; names are relative to that module on both
sides. Whatever is not listed goes by its name.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Piece:
    """Part of a named tensor: `length` entries from `start` along `dim`, or all of it."""

    name: str
    dim: int = 0
    start: int = 0
    length: int | None = None

    def of(self, tensor: Tensor) -> Tensor:
        return tensor if self.length is None else tensor.narrow(self.dim, self.start, self.length)

    def under(self, prefix: str) -> "Piece":
        return replace(self, name=f"{prefix}.{self.name}" if prefix else self.name)


@dataclass(frozen=True)
class Link:
    """`target`, in the implementation, holds the same numbers as `source`, in the plain module."""

    source: Piece
    target: Piece
    transposed: bool = False
    #: The target's axes in the source's order, where a transposition does not give that.
    order: tuple[int, ...] = ()

    def in_source_order(self, target: Tensor) -> Tensor:
        """A view of the target's piece."""
        piece = self.target.of(target)
        return piece.permute(self.order) if self.order else piece.mT if self.transposed else piece

    def views(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """The two pieces in one shape; the target's is always a view."""
        in_source, in_target = self.source.of(source), self.in_source_order(target)
        return in_source.reshape(in_target.shape), in_target

    def renamed(self, sources: Mapping[str, str], targets: Mapping[str, str]) -> "Link":
        return replace(
            self,
            source=replace(self.source, name=sources[self.source.name]),
            target=replace(self.target, name=targets[self.target.name]),
        )


def joined(
    target: str, sources: Mapping[str, int], *, dim: int = 0, transposed: bool = False
) -> list[Link]:
    """Links for a `target` made of `sources` side by side, each with its length along `dim`."""
    links, start = [], 0
    for name, length in sources.items():
        links.append(Link(Piece(name), Piece(target, dim, start, length), transposed))
        start += length
    return links


@torch.no_grad()
def push(
    links: Iterable[Link], sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]
) -> None:
    """Copy those of the plain module's tensors that are in `sources` into an implementation's."""
    for link in links:
        if link.source.name in sources:
            in_source, in_target = link.views(sources[link.source.name], targets[link.target.name])
            in_target.copy_(in_source)


@torch.no_grad()
def pull(
    links: Sequence[Link], shape: torch.Size, targets: Mapping[str, Tensor], *, add: bool
) -> Tensor | None:
    """One of the plain module's tensors, from its `links` and an implementation's tensors.

    Gradients of a weight that is stored twice `add` up. What no link covers is zero.
    """
    present = [link for link in links if link.target.name in targets]
    if not present:
        return None
    first = targets[present[0].target.name]
    if len(present) == 1 and present[0].source.length is None:
        return present[0].in_source_order(first).reshape(shape)
    whole = first.new_zeros(shape)
    for link in present:
        in_source, in_target = link.views(whole, targets[link.target.name])
        in_source.add_(in_target) if add else in_source.copy_(in_target)
    return whole
