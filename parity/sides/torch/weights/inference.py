"""Finds renamed, transposed, fused and split weights by their values."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace
from itertools import permutations

import torch
from torch import Tensor

from parity.sides.torch.weights.links import Link, Piece

# Fewer numbers than this can be equal by chance in 16 bits.
_FEWEST = 3
# Those of a 3D convolution.
_MOST_AXES = 5


def same_values(in_source: Tensor, in_target: Tensor) -> bool:
    if in_source.device == in_target.device and in_source.dtype == in_target.dtype:  # noqa: SIM102
        if in_source.is_set_to(in_target):
            return True
    return in_source.shape == in_target.shape and torch.equal(
        in_source, in_target.to(in_source.device, in_source.dtype)
    )


def is_constant(tensor: Tensor) -> bool:
    """True of fresh norm weights and biases, whose values say nothing about which they are."""
    flat = tensor.detach().flatten()
    return bool((flat[:16] == flat[:1]).all() and (flat == flat[:1]).all())


@torch.no_grad()
def unique_matches(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> list[Link]:
    """Each piece of a target that has the values of one source, or of a part of it."""
    varied = {n: t for n, t in sources.items() if t.numel() >= _FEWEST and not is_constant(t)}
    claims: dict[Piece, list[Link]] = defaultdict(list)
    for target, in_target in targets.items():
        for source, in_source in varied.items():
            if link := next(_matches(source, in_source, target, in_target), None):
                claims[link.target].append(link)
    # Layers cloned from one prototype hold equal values; then the values settle nothing.
    return [claim[0] for claim in claims.values() if len(claim) == 1]


@torch.no_grad()
def infer_links(
    sources: Mapping[str, Tensor], targets: Mapping[str, Tensor], linked: Collection[str]
) -> list[Link]:
    """Links for `targets`, leaving out any that could be wrong. `linked` sources already have one,
    but may be stored a second time."""
    if not targets:
        return []
    links = unique_matches(sources, targets)
    links = [link for link in links if _is_covered(link.source.name, links, sources)]
    done = {*linked, *(link.source.name for link in links)}
    rest = {name: tensor for name, tensor in sources.items() if name not in done}
    links += _biases(links, sources, targets, done)
    done, used = {k.source.name for k in links}, {k.target.name for k in links}
    return links + _last_equal_pairs(
        {name: tensor for name, tensor in rest.items() if name not in done},
        {name: tensor for name, tensor in targets.items() if name not in used},
    )


def _is_covered(name: str, links: list[Link], sources: Mapping[str, Tensor]) -> bool:
    pieces = {link.source for link in links if link.source.name == name}
    return sum(piece.of(sources[name]).numel() for piece in pieces) >= sources[name].numel()


def _matches(source: str, in_source: Tensor, target: str, in_target: Tensor) -> Iterator[Link]:
    for transposed in (False, True) if in_target.ndim == 2 else (False,):
        turned = in_target.mT if transposed else in_target
        if in_source.numel() == in_target.numel():
            fits = in_source.shape == turned.shape or (
                in_source.ndim != turned.ndim and not transposed
            )
            if fits and same_values(in_source, turned.reshape(in_source.shape)):
                yield Link(Piece(source), Piece(target), transposed)
        elif in_source.numel() < in_target.numel():
            for dim, start in _places(in_source, turned):
                piece = Piece(target, 1 - dim if transposed else dim, start, in_source.shape[dim])
                yield Link(Piece(source), piece, transposed)
        elif in_target.numel() >= _FEWEST:
            for dim, start in _places(turned, in_source):
                yield Link(Piece(source, dim, start, turned.shape[dim]), Piece(target), transposed)
    if in_source.numel() == in_target.numel():
        for order in _orders(in_source, in_target):
            yield Link(Piece(source), Piece(target), order=order)


def _orders(in_source: Tensor, in_target: Tensor) -> Iterator[tuple[int, ...]]:
    """Other frameworks put a convolution's channels last, and give heads an axis of their own."""
    # No order of the axes moves the first element.
    corners = (tensor[(0,) * tensor.ndim].cpu() for tensor in (in_source, in_target))
    if 2 < in_target.ndim <= _MOST_AXES and same_values(*corners):
        for order in permutations(range(in_target.ndim)):
            if same_values(in_source, in_target.permute(order).reshape(in_source.shape)):
                yield order


def _places(part: Tensor, whole: Tensor) -> Iterator[tuple[int, int]]:
    """Each (axis, start) at which `part` lies in `whole`."""
    if part.ndim != whole.ndim:
        return
    unequal = [dim for dim in range(part.ndim) if part.shape[dim] != whole.shape[dim]]
    if len(unequal) != 1:
        return
    dim, corner = unequal[0], (0,) * part.ndim
    edge = whole.movedim(dim, -1)[corner[1:]][: whole.shape[dim] - part.shape[dim] + 1]
    for start in (edge == part[corner].item()).nonzero().flatten().tolist():
        if same_values(part, whole.narrow(dim, start, part.shape[dim])):
            yield dim, start


def _biases(
    links: list[Link],
    sources: Mapping[str, Tensor],
    targets: Mapping[str, Tensor],
    done: Collection[str],
) -> list[Link]:
    """A bias of zeros lies where its weight does."""
    found = []
    for link in links:
        source, target = (
            replace(piece, name=re.sub("(weight|kernel)?$", "bias", piece.name, count=1), dim=0)
            for piece in (link.source, link.target)
        )
        if source.name in sources and source.name not in done and target.name in targets:
            in_source, in_target = sources[source.name], targets[target.name]
            inside = all(
                t.ndim == 1 and p.start + (p.length or 0) <= len(t)
                for p, t in ((source, in_source), (target, in_target))
            )
            if inside and same_values(source.of(in_source), target.of(in_target)):
                found.append(Link(source, target))
    return found


def _last_equal_pairs(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> list[Link]:
    """Equal tensors that have no rival, once nothing else on either side is unaccounted for."""
    sources = {name: tensor for name, tensor in sources.items() if tensor.requires_grad}
    targets = {name: tensor for name, tensor in targets.items() if tensor.requires_grad}
    twins = {s: [t for t in targets if same_values(sources[s], targets[t])] for s in sources}
    if len(sources) != len(targets) or not all(twins.values()):
        return []
    return [
        Link(Piece(source), Piece(found[0]))
        for source, found in twins.items()
        if len(found) == 1 and sum(found == other for other in twins.values()) == 1
    ]
