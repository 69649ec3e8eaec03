"""Which parts of the plain module's weights a pruned implementation holds."""

from parity.models.fairseq_mha.plain import MultiheadAttention
from parity.sides.torch.weights.links import Link, Piece


def kept_ranges(plain: MultiheadAttention) -> list[tuple[int, int]]:
    """(start, length) along the heads' axis: one for each kept head, or one for them all."""
    if not plain.kept_heads:
        return [(0, plain.embed_dim)]
    return [(head * plain.head_dim, plain.head_dim) for head in plain.kept_heads]


def gathered(
    target: str, sources: list[str], ranges: list[tuple[int, int]], dim: int
) -> list[Link]:
    """Links for a `target` that holds `ranges` of each of `sources`, end to end along `dim`."""
    pieces = [Piece(name, dim, start, length) for name in sources for start, length in ranges]
    length = ranges[0][1]
    return [Link(piece, Piece(target, dim, n * length, length)) for n, piece in enumerate(pieces)]
