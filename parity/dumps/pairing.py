"""Finds the reference's values among a dump's tensors, by their numbers alone.

Both are read as matrices with the same rows. A value is then one or more runs of columns of dumped
tensors, which covers fused projections, padded vocabularies and shards alike.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import accumulate, permutations
from operator import mul

import torch
from torch import Tensor
from torch.nn import functional

from parity.dumps.values import Rows, Value

# By `distance`, the most for two tensors of one size that have a cosine of 0.5.
RELATED = 0.7
# Rounding through 30 layers of bfloat16 stays under this, and chance never comes so near.
_SURE = 0.05
# A run is looked up by so many first columns, and so many of the nearest are compared in full.
_KEY_COLUMNS, _NEAREST = 8, 12
# The usual degrees of tensor parallelism, and the most ranks that parity itself runs.
_SHARDS, _MOST_PIECES = (2, 3, 4, 8), 16
_RANK = re.compile(r"(?i)(?<![a-z])(tp|rank|pid)[_ -]?\d+")


def distance(first: Tensor, second: Tensor) -> float:
    """0 for equal matrices and 1 for unrelated ones. Each row counts alike, however large."""
    sizes = torch.hypot(first.norm(dim=-1), second.norm(dim=-1))
    return float(((first - second).norm(dim=-1) / sizes).nanmean().nan_to_num(1))


def _gap(first: Tensor, second: Tensor) -> float:
    """As `distance`, but a tensor that only has a wrong factor is near, however large that is."""
    if (gap := distance(first, second)) < 2 * _SURE:
        return gap
    scaled = distance(first * ((first * second).sum() / first.square().sum()), second)
    return min(gap, _SURE + scaled) if scaled < _SURE else gap


def _varies_alike(first: Tensor, second: Tensor) -> bool:
    """Columns that hardly change, as in a table of cosines, are near many others by chance."""
    return len(first) < 4 or _gap(first - first.mean(0), second - second.mean(0)) < RELATED


@dataclass(eq=False)
class Reading:
    """A dumped tensor as a matrix."""

    #: It and its equals.
    names: list[str]
    #: With its axes in the order that they are read in.
    tensor: Tensor
    row_count: int
    layout: str
    sample: Tensor

    def matrix(self) -> Tensor:
        return self.tensor.reshape(self.row_count, -1)


@dataclass(frozen=True)
class Piece:
    reading: Reading
    start: int
    width: int
    distance: float = field(compare=False)

    def of(self, matrix: Tensor) -> Tensor:
        return matrix[:, self.start : self.start + self.width]


@dataclass(frozen=True)
class Match:
    pieces: Sequence[Piece]
    #: To be added: the dump has the module's output before its bias, which a later kernel adds.
    bias: Tensor | None = None

    @property
    def distance(self) -> float:
        return sum(p.distance * p.width for p in self.pieces) / sum(p.width for p in self.pieces)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(piece.reading.names[0] for piece in self.pieces))

    @property
    def layout(self) -> str:
        first, words = self.pieces[0], [self.pieces[0].reading.layout]
        if len(self.pieces) > 1:
            words.append(f"{len(self.pieces)} parts side by side")
        elif first.width < first.reading.sample.shape[1]:
            words.append(f"columns {first.start} to {first.start + first.width - 1}")
        return ", ".join(filter(None, [*words, "before its bias" * (self.bias is not None)]))

    def tensor(self, value: Value) -> Tensor:
        """In the value's shape, with zeros for padding that the dump lacks."""
        parts = []
        for piece in self.pieces:
            part = piece.of(piece.reading.matrix())
            part = part.float() if part.element_size() == 1 else part
            if len(part) != value.rows.count:
                real = torch.tensor(value.rows.real)
                part = part.new_zeros(value.rows.count, piece.width).index_copy(0, real, part)
            parts.append(part)
        whole = (torch.cat(parts, 1) if parts[1:] else parts[0]).reshape(value.shape)
        return whole if self.bias is None else whole + self.bias


def _arrangements(tensor: Tensor, batch: int) -> Iterator[tuple[Tensor, str]]:
    views = [tensor.squeeze()]
    if tensor.ndim == 3 and 1 < batch < len(tensor) and len(tensor) % batch == 0:
        views.append(tensor.unflatten(0, (batch, -1)))  # Batch and heads may share an axis.
    for view in views:
        axes = tuple(range(view.ndim))
        for order in permutations(axes) if view.ndim <= 4 else [axes]:
            moved = view.permute(order)
            yield moved, "" if order == axes else f"axes reordered to {list(moved.shape)}"


class _Index:
    """Every reading of the dump's tensors that has the rows of some values."""

    def __init__(self, tensors: Mapping[str, Tensor], values: Sequence[Value]) -> None:
        self.rows: Rows = values[0].rows
        widths, self.readings = {value.sample.shape[1] for value in values}, list[Reading]()
        alike: dict[bytes, list[Reading]] = defaultdict(list)
        for name, tensor in tensors.items():
            for reading in self._readings(name, tensor, values[0].shape[0], widths):
                known = alike[reading.sample[:, :64].numpy().tobytes()]
                if equal := [e for e in known if torch.equal(e.matrix(), reading.matrix())]:
                    equal[0].names.append(name)
                else:
                    known.append(reading)
                    self.readings.append(reading)
        self._starts: list[tuple[Reading, int]] = []
        keys = [self._keys(values[0].sample, 1)[:0]]
        for reading in self.readings:
            step = math.gcd(reading.sample.shape[1], _KEY_COLUMNS)
            keys.append(self._keys(reading.sample, step))
            self._starts += ((reading, at) for at in range(0, len(keys[-1]) * step, step))
        self._all_keys = torch.cat(keys)
        self._first = dict(zip(values, self._look_up([v.sample for v in values]), strict=True))
        #: For each run that was looked at, how near the nearest value is.
        self.nearest: dict[Piece, float] = defaultdict(lambda: math.inf)

    def _readings(
        self, name: str, tensor: Tensor, batch: int, widths: Collection[int]
    ) -> Iterator[Reading]:
        for count in {self.rows.count, len(self.rows.real or ()) or self.rows.count}:
            for view, layout in _arrangements(tensor, batch):
                leading = list(accumulate(view.shape[:-1], mul)) or [1]
                if count in leading or (not layout and view.numel() / count in widths):
                    packed = "without padding" * (count < self.rows.count)
                    sample = self.rows.sample(view.reshape(count, -1))
                    yield Reading([name], view, count, layout or packed, sample)

    @staticmethod
    def _keys(sample: Tensor, step: int) -> Tensor:
        """For the run that starts at every `step`th column, the direction of each row."""
        padded = functional.pad(sample, (0, max(0, _KEY_COLUMNS - sample.shape[1])))
        runs = padded.unfold(1, _KEY_COLUMNS, step).transpose(0, 1)
        return functional.normalize(runs, dim=2).flatten(1)

    def _look_up(self, samples: Sequence[Tensor]) -> list[list[tuple[Reading, int]]]:
        keys = torch.cat([self._keys(sample[:, :_KEY_COLUMNS], 1) for sample in samples])
        scores = keys @ self._all_keys.T / keys.square().sum(1, keepdim=True)
        best = scores.topk(min(_NEAREST, len(self._starts)))
        # A key is a small sample, so it is held to less than the cosine of `RELATED`. Beside a key
        # that is as good as equal, only others like it are worth comparing.
        least = torch.where(best.values[:, :1] > 1 - _SURE**2, 1 - _SURE, 0.3)
        kept = zip(best.indices, best.values > least, strict=True)
        return [[self._starts[at] for at in row[keep].tolist()] for row, keep in kept]

    def _cover(self, value: Value, most: int, furthest: float) -> Match | None:
        """From the first column on, the nearest runs of at `most` so many columns."""
        pieces: list[Piece] = []
        rest = value.sample
        while rest.shape[1] and len(pieces) < _MOST_PIECES:
            found = []
            starts = self._look_up([rest])[0] if pieces else self._first[value]
            for reading, start in starts[: _NEAREST if most == value.sample.shape[1] else 2]:
                run = reading.sample[:, start : start + min(most, rest.shape[1])]
                # A short run is only the end of a value. Elsewhere it would fit by chance.
                is_short = run.shape[1] < min(rest.shape[1], _KEY_COLUMNS)
                # Going back within a tensor would put heads that are out of order in order.
                if is_short or any(p.reading is reading and p.start >= start for p in pieces):
                    continue
                gap = _gap(run, own := rest[:, : run.shape[1]])
                if gap < _SURE or (gap < furthest and _varies_alike(run, own)):
                    found.append(piece := Piece(reading, start, run.shape[1], gap))
                    self.nearest[piece] = min(self.nearest[piece], gap)
            best = min(found, key=lambda piece: piece.distance, default=None)
            if best is None:
                return None
            pieces.append(best)
            rest = rest[:, best.width :]
        return None if rest.shape[1] else Match(pieces)

    def find(self, value: Value) -> Match | None:
        width = value.sample.shape[1]
        best = self._cover(value, width, RELATED)
        # In a shard of fused projections, a run ends before the tensor does.
        for shards in (n for n in _SHARDS if width % n == 0):
            if best is None or best.distance > _SURE:
                other = self._cover(value, width // shards, best.distance / 2 if best else RELATED)
                best = other if other and (not best or other.distance < best.distance / 2) else best
        return best

    def worst_copy(self, value: Value, match: Match) -> Match:
        """Where each rank has the whole value, the one that is furthest off."""
        (first, *others), found = match.pieces, [match]
        names = {_RANK.sub("", name) for name in first.reading.names if _RANK.search(name)}
        for reading in self.readings if names and not others else ():
            is_copy = any(_RANK.sub("", name) in names for name in reading.names)
            if is_copy and reading.tensor.stride() == first.reading.tensor.stride():
                gap = distance(first.of(reading.sample), value.sample)
                found.append(Match([replace(first, reading=reading, distance=gap)]))
        return max(found, key=lambda each: each.distance if each.distance < RELATED else -1)


def pair_values(
    values: Sequence[Value], tensors: Mapping[str, Tensor], biases: Mapping[Value, Tensor]
) -> dict[Value, Match]:
    """Each value with the dumped tensor that is nearest to it, unless another value is nearer to
    that: a block's output is much like that of its last layer. In the order of the pass."""
    floats = {n: t for n, t in tensors.items() if t.is_floating_point() and t.numel() > 1}
    groups: dict[Rows, list[Value]] = defaultdict(list)
    for value in values:
        groups[value.rows].append(value)
    matches = {}
    for group in groups.values():
        index = _Index(floats, group)
        for value, match in [(value, index.find(value)) for value in group]:
            if match and all(p.distance <= index.nearest[p] for p in match.pieces):
                match = index.worst_copy(value, match)
                matches[value] = _before_bias(value, match, biases.get(value))
    # A tensor that is clearly one value's is not another's too, read in another way.
    pieces = [piece for match in matches.values() for piece in match.pieces]
    sure = {piece.reading.names[0]: piece.reading for piece in pieces if piece.distance < _SURE}
    return {
        value: matches[value]
        for value in values
        if value in matches
        if all(
            p.distance < _SURE or sure.get(p.reading.names[0], p.reading) is p.reading
            for p in matches[value].pieces
        )
    }


def _before_bias(value: Value, match: Match, bias: Tensor | None) -> Match:
    if bias is None or value.is_result:
        return match
    found = torch.cat([piece.of(piece.reading.sample) for piece in match.pieces], 1)
    added = value.rows.sample(bias.expand(value.shape).reshape(value.rows.count, -1))
    is_nearer = distance(found + added, value.sample) < distance(found, value.sample) / 2
    return replace(match, bias=bias) if is_nearer else match


def whole_match(value: Value, name: str, tensor: Tensor) -> Match:
    """For a tensor that is known to be this value, however unlike it."""
    matrix = tensor.reshape(-1, value.sample.shape[1])
    reading = Reading([name], tensor, len(matrix), "", value.rows.sample(matrix))
    return Match([Piece(reading, 0, matrix.shape[1], 1.0)])
