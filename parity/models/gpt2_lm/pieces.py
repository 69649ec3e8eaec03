"""The embedding and the LM head, split along the vocabulary. The last piece may be smaller."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from parity.sides.torch.weights.links import Link, Piece


class SplitEmbedding(nn.Module):
    """An embedding stored as several parameters, each holding a range of rows."""

    def __init__(self, plain: nn.Embedding, count: int) -> None:
        super().__init__()
        self.size = plain.num_embeddings
        self.rows = math.ceil(self.size / count)
        ranges = plain.weight.detach().split(self.rows)
        self.pieces = nn.ParameterList(nn.Parameter(rows.clone()) for rows in ranges)
        self.weight_links = [
            Link(Piece("weight", 0, index * self.rows, len(rows)), Piece(f"pieces.{index}"))
            for index, rows in enumerate(ranges)
        ]

    def forward(self, ids: Tensor) -> Tensor:
        # An id outside the vocabulary goes to the first or last piece, so its lookup still raises.
        owner = (ids // self.rows).clamp(0, len(self.pieces) - 1)
        found = self.pieces[0].new_zeros(())
        for index, piece in enumerate(self.pieces):
            owned = owner == index
            rows = F.embedding(torch.where(owned, ids - index * self.rows, 0), piece)
            found = torch.where(owned[..., None], rows, found)
        assert isinstance(found, Tensor)
        return found


class SplitHead(nn.Module):
    """Computes the logits with one matmul for each range of the vocabulary. `source` is the head's
    weight, or the split embedding if the two are tied."""

    def __init__(self, source: nn.Parameter | SplitEmbedding, count: int) -> None:
        super().__init__()
        if isinstance(source, SplitEmbedding):
            # In a tuple, so that the pieces are registered once, under the embedding's name.
            self.tied: tuple[SplitEmbedding, ...] = (source,)
            self.rows = math.ceil(source.size / count)
        else:
            self.tied, self.weight = (), source
            self.rows = math.ceil(len(source) / count)

    def forward(self, hidden: Tensor) -> Tensor:
        tables = self.tied[0].pieces if self.tied else [self.weight]
        ranges = (rows for table in tables for rows in table.split(self.rows))
        return torch.cat([F.linear(hidden, rows) for rows in ranges], dim=-1)
