"""Rewrites of fairseq's attention, its masks and its cache."""

import torch
import torch.nn.functional as F

from benchmarks.detection.catalogue.pieces import with_scaled_gradient
from benchmarks.detection.entries import Cause, Family, Kind, Patch
from parity.models.fairseq_mha.fused import BlockSparseAttention, FusedAttention
from parity.models.fairseq_mha.plain import MultiheadAttention

FAMILY = Family(
    name="fairseq-mha",
    config={"embed_dim": 24, "num_heads": 4},
    inputs={"batch": 3, "seq_len": 16},
    held_out=True,
)
fault, sound = FAMILY.fault, FAMILY.sound
EXTRA_KEYS = {"add_bias_kv": True, "add_zero_attn": True}
DECODE = {"checks": ("forward", "decode"), "config": {"self_attention": True}}


class Masks(Patch, MultiheadAttention):
    """The plain module behind a conversion of its masks."""

    def forward(self, query, key, value, key_padding_mask=None, attn_mask=None, **more):
        padding, mask = self.convert(key_padding_mask, attn_mask, query)
        return super().forward(query, key, value, padding, attn_mask=mask, **more)


@sound(config=EXTRA_KEYS)
class FusedWithExtraKeys(FusedAttention):
    """One merged mask on torch's fused kernel, with the learnt and the zero key."""


@sound(config={"keep_heads": 3})
class HeadsRemoved(FusedAttention):
    """Pruned heads are gone, where the reference zeroes them."""


@sound(**DECODE)
class PackedAndCached(FusedAttention):
    """One projection, decoding through a cache whose rows are reordered."""


@sound(config={"layout": "local", "block_size": 4}, inputs={"padding": "none"})
def blocks_skipped(plain):
    """Only the blocks of scores that the layout keeps are computed."""
    return BlockSparseAttention(plain)


@sound()
class RowByRow(Patch, MultiheadAttention):
    """One row of the batch at a time."""

    def forward(self, query, key, value, key_padding_mask=None, **more):
        rows = []
        for row in range(query.shape[1]):
            padding = None if key_padding_mask is None else key_padding_mask[row, None]
            parts = (part[:, row, None] for part in (query, key, value))
            rows.append(super().forward(*parts, padding, **more)[0])
        return torch.cat(rows, 1), None


@fault(Kind.OPTION, config={"add_zero_attn": True})
def zero_key_dropped(plain):
    """add_zero_attn is not passed on."""
    plain.config = plain.config.model_copy(update={"add_zero_attn": False})


@fault(Kind.WEIGHTS, cause=Cause.SWAPPED_WEIGHTS, config=EXTRA_KEYS)
def learnt_key_and_value_swapped(plain):
    """bias_k is loaded into bias_v."""
    plain.bias_k, plain.bias_v = plain.bias_v, plain.bias_k


@fault(Kind.FORMULA, cause=Cause.SCORE_SCALE)
def scaled_twice(plain):
    """The queries are scaled, and the kernel scales them again."""
    plain.scaling **= 2


@fault(Kind.MASK)
class BooleanMaskAdded(Masks):
    """True adds 1 to a score instead of hiding it."""

    def convert(self, padding, mask, query):
        return padding, None if mask is None else mask.to(query.dtype)


@fault(Kind.SHORTCUT, cause=Cause.PADDING_IGNORED)
class OneMaskOrTheOther(Masks):
    """The padding is dropped when attn_mask is given."""

    def convert(self, padding, mask, query):
        return padding if mask is None else None, mask


@fault(Kind.MASK)
class PaddingMovedToTheRight(Masks):
    """The padding mask is rebuilt from each row's length."""

    def convert(self, padding, mask, query):
        return None if padding is None else padding.byte().sort(-1).values.bool(), mask


@fault(Kind.POSITIONS, **DECODE)
class PaddingHistoryLost(FusedAttention):
    """The cache forgets which earlier keys were padding."""

    def _append(self, entry, key, value, padding):
        entry["prev_key_padding_mask"] = None
        super()._append(entry, key, value, padding)


@fault(Kind.POSITIONS, **DECODE)
class ValuesNotReordered(FusedAttention):
    """When beams move, cached values stay where they were."""

    def reorder_incremental_state(self, state, order):
        values = self._entry(state)["prev_value"]
        super().reorder_incremental_state(state, order)
        self._entry(state)["prev_value"] = values[torch.arange(len(order)) % len(values)]


@fault(Kind.REWRITE)
class EqualShapesTakenForSelfAttention(Patch, MultiheadAttention):
    """Keys stand in for values whenever the two have one shape."""

    def forward(self, query, key, value, **more):
        return super().forward(query, key, key if key.shape == value.shape else value, **more)


@fault(Kind.SIZE, threshold=65)
class OldestKeysFallOut(FusedAttention):
    """The kernel's buffer holds 64 keys, and the oldest fall out."""

    def _kernel(self, queries, keys, values, mask):
        keys, values = ([part[:, :, -64:] for part in parts] for parts in (keys, values))
        return super()._kernel(queries, keys, values, None if mask is None else mask[..., -64:])


@fault(Kind.BACKWARD, "k_proj", cause=Cause.DETACHED_GRADIENT)
class KeysDetached(Patch):
    """Keys go through a cache that holds no graph back to the input."""

    def forward(self, key):
        return F.linear(key.detach(), self.weight, self.bias)


@fault(Kind.BACKWARD, "out_proj", cause=Cause.SCALED_GRADIENT)
class BiasGradientAveraged(Patch):
    """The bias's gradient is a mean over the batch, where it should be a sum."""

    def forward(self, heads):
        return F.linear(heads, self.weight, with_scaled_gradient(self.bias, 1 / heads.shape[1]))
