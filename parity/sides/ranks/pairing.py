"""Finds which parts of the reference's weights one rank holds."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby

import torch
from torch import Tensor

from parity.sides.devices import generator
from parity.sides.torch.weights.inference import same_values, unique_matches
from parity.sides.torch.weights.links import Link, Piece
from parity.sides.torch.weights.names import link_by_name, same_names_of

#: By a fingerprint of its values, each row or column that has them: weight, axis and index.
_Slices = dict[int, list[tuple[str, int, int]]]


def shard_links(sources: Mapping[str, Tensor], targets: Mapping[str, Tensor]) -> list[Link]:
    """Whole tensors by name; then matrices row by row, however they were cut, fused or
    interleaved; then each bias as its weight; then the rest by value."""
    names = same_names_of(sources, targets)

    def holds(link: Link | None) -> bool:
        ends = link and (sources[link.source.name], targets[link.target.name])
        return bool(link and ends and same_values(*link.views(*ends)))

    def unlinked() -> dict[str, Tensor]:
        done = {link.target.name for link in links}
        return {name: tensor for name, tensor in targets.items() if name not in done}

    named = (link_by_name(name, sources[name], own, targets[own]) for own, name in names.items())
    links = [link for link in named if link and holds(link)]
    if matrices := {name: tensor for name, tensor in unlinked().items() if tensor.ndim > 1}:
        slices = _slices(sources)
        for name, tensor in matrices.items():
            options = (_by_slices(slices, name, tensor, axis, names.get(name)) for axis in (0, 1))
            links += filter(holds, max(options, key=_length))
    for name, bias in unlinked().items():
        guesses = _as_its_weight(name, bias, links, sources)
        links += next((guess for guess in guesses if all(map(holds, guess))), [])
    return links + unique_matches(sources, unlinked())


def _fingerprints(tensor: Tensor, axis: int) -> list[int]:
    bits = tensor.detach().cpu().float().movedim(axis, 0).flatten(1).contiguous().view(torch.int32)
    factors = torch.randint(2**62, bits.shape[1:], generator=generator(0, "slices", bits.shape[1]))
    return [int(each) for part in bits.split(256) for each in (part * factors).sum(1).tolist()]


def _slices(sources: Mapping[str, Tensor]) -> _Slices:
    found: _Slices = defaultdict(list)
    for name, tensor in sources.items():
        for axis in (0, 1) if tensor.ndim > 1 else ():
            for index, fingerprint in enumerate(_fingerprints(tensor, axis)):
                found[fingerprint].append((name, axis, index))
    return found


def _by_slices(
    slices: _Slices, name: str, tensor: Tensor, axis: int, namesake: str | None
) -> list[Link]:
    """A link for each run of slices that lie side by side in both tensors."""
    places = []
    for at, fingerprint in enumerate(_fingerprints(tensor, axis)):
        options = [
            each for each in slices.get(fingerprint, ()) if each[1] == axis or tensor.ndim == 2
        ]
        # Layers cloned from one prototype hold equal values.
        options = [each for each in options if each[0] == namesake] or options
        if len(options) == 1:
            places.append((at, *options[0]))
    links = []
    runs = groupby(enumerate(places), lambda p: (p[1][0] - p[0], *p[1][1:3], p[1][3] - p[0]))
    for _, run in runs:
        (at, source, dim, start), *rest = (place for _, place in run)
        pieces = Piece(source, dim, start, 1 + len(rest)), Piece(name, axis, at, 1 + len(rest))
        links.append(Link(*pieces, transposed=dim != axis))
    return links


def _length(links: Sequence[Link]) -> int:
    return sum(link.target.length or 0 for link in links)


def _as_its_weight(
    name: str, bias: Tensor, links: Sequence[Link], sources: Mapping[str, Tensor]
) -> Iterator[list[Link]]:
    """A bias of zeros cannot be traced by value. Guess that it is split as its weight, or whole."""
    own = [link for link in links if link.target.name == name.removesuffix("bias") + "weight"]
    biases = [link.source.name.removesuffix("weight") + "bias" for link in own]
    if bias.ndim != 1 or not own or not all(each in sources for each in biases):
        return
    along = all(
        len(sources[each]) == sources[link.source.name].shape[link.source.dim]
        for link, each in zip(own, biases, strict=True)
    )
    if along and _length(own) == len(bias):
        yield [
            Link(replace(link.source, name=each, dim=0), replace(link.target, name=name, dim=0))
            for link, each in zip(own, biases, strict=True)
        ]
    if sources[biases[0]].shape == bias.shape:
        yield [Link(Piece(biases[0]), Piece(name))]
