"""Block-sparse attention: each block of queries meets only the keys that its layout row keeps."""

from itertools import groupby

import torch
from torch import Tensor, nn

from parity.models.fairseq_mha.fused import FusedAttention
from parity.models.fairseq_mha.masks import block_layout
from parity.models.fairseq_mha.plain import MultiheadAttention
from parity.sides.torch.context import Context


class BlockSparseAttention(FusedAttention):
    def _attend(
        self, queries: Tensor, keys: Tensor, values: Tensor, mask: Tensor | None, first: int
    ) -> Tensor:
        size, count = self.config.block_size, queries.shape[2]
        layout = [
            tuple(row) for row in block_layout(self.config, first + count, keys.shape[2]).tolist()
        ]
        # Neighbouring queries that see the same blocks share one call of the kernel.
        rows = (layout[position // size] for position in range(first, first + count))
        runs = [(row, sum(1 for _ in run)) for row, run in groupby(rows)]
        lengths = [length for _, length in runs]

        # Split once instead of slicing: each slice allocates a full-size gradient in backward.
        key_blocks, value_blocks = keys.split(size, dim=2), values.split(size, dim=2)
        masks = (
            None if mask is None else mask.expand(*mask.shape[:-2], count, -1).split(lengths, -2)
        )
        outputs = []
        for index, block in enumerate(queries.split(lengths, dim=2)):
            kept = [column for column, exists in enumerate(runs[index][0]) if exists]
            if not kept and not (self.config.add_bias_kv or self.config.add_zero_attn):
                outputs.append(torch.zeros_like(block))
                continue
            part = None
            if masks is not None and kept:
                columns = masks[index].split(size, dim=-1)
                part = torch.cat([columns[column] for column in kept], dim=-1)
            seen = [key_blocks[c] for c in kept], [value_blocks[c] for c in kept]
            outputs.append(self._kernel(block, *seen, part))
        return torch.cat(outputs, dim=2)


def build(module: MultiheadAttention, context: Context) -> nn.Module:
    return BlockSparseAttention(module)
