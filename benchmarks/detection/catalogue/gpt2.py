"""Optimisations of GPT-2, its loss and its cache."""

import math
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from torch import nn

from benchmarks.detection.catalogue.pieces import wide, with_scaled_gradient
from benchmarks.detection.entries import Cause, Family, Kind, Patch
from parity.models.gpt2_lm import OptimizedOptions, optimized
from parity.models.gpt2_lm.model import CACHE

FAMILY = Family(
    name="gpt2-lm",
    config={"vocab_size": 97, "n_embd": 32, "n_inner": 64, "n_layer": 2, "n_head": 4},
    inputs={"batch": 2, "seq_len": 12},
)
fault, sound = FAMILY.fault, FAMILY.sound
ATTENTION, ACTIVATION = "transformer.h.1.attn", "transformer.h.0.mlp.act"
DECODE = ("forward", "decode")


class Attention(Patch):
    """On torch's fused kernel. The additive mask holds both causality and padding."""

    def forward(self, hidden_states, attention_mask=None, **kwargs):
        packed = self.c_attn(hidden_states).unflatten(-1, (3, self.num_heads, -1))
        query, key, value = packed.permute(2, 0, 3, 1, 4)
        if (cache := kwargs.get(CACHE)) is not None:
            key, value = cache.update(key, value, self.layer_idx)
        heads = self.attend(query, key, value, attention_mask)
        return self.resid_dropout(self.c_proj(heads.transpose(1, 2).flatten(2))), None

    def attend(self, query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, mask)


def _optimized(model, **options):
    return optimized.build(model, SimpleNamespace(options=OptimizedOptions(**options)))


def _with_loss(model, reduce):
    """`reduce` takes each token's loss and whether its label counts, both (batch, position)."""

    def loss(logits, labels, **unused):
        losses = F.cross_entropy(wide(logits[:, :-1]).mT, labels[:, 1:], reduction="none")
        return reduce(losses, labels[:, 1:] != -100)

    model.loss_function = loss


@sound()
def in_pieces(model):
    """The token table, the head and the loss are each taken in pieces."""
    return _optimized(model, head_pieces=3, embedding_pieces=2, loss_slice=8)


@sound()
def recomputed_layers(model):
    """Each layer runs again in the backward pass."""
    return _optimized(model, recompute=True)


@sound(checks=DECODE)
def cached_on_the_fused_kernel(model):
    """Transformers' own SDPA path, decoding through its cache."""
    model.set_attn_implementation("sdpa")


@sound("transformer.h.*.mlp.act")
class GeluWithFloat32Constants(Patch):
    """Horner's form, with constants of eight digits."""

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.79788456 * x * (1 + 0.044715 * x * x)))


@sound("transformer.h.*.mlp")
class LinearLayers(nn.Module):
    """Renamed nn.Linear layers with transposed weights, in the place of Conv1D."""

    def __init__(self, plain):
        super().__init__()
        self.up, self.down = self._linear(plain.c_fc), self._linear(plain.c_proj)

    @staticmethod
    def _linear(conv):
        layer = nn.Linear(*conv.weight.shape, dtype=conv.weight.dtype)
        layer.load_state_dict({"weight": conv.weight.T, "bias": conv.bias})
        return layer

    def forward(self, hidden):
        return self.down(F.gelu(self.up(hidden), approximate="tanh"))


@sound()
def loss_summed_by_row(model):
    """Each row's losses are summed first, and the total is divided by the count of labels."""
    _with_loss(model, lambda losses, counted: losses.sum(1).sum() / counted.sum())


@fault(Kind.FORMULA, ACTIVATION, cause=Cause.GELU)
def exact_gelu(plain):
    """The erf form in the place of the tanh form."""
    return nn.GELU()


@fault(Kind.FORMULA, ACTIVATION, cause=Cause.GELU)
class SigmoidGelu(Patch):
    """x * sigmoid(1.702 x)."""

    def forward(self, x):
        return x * torch.sigmoid(1.702 * x)


@fault(Kind.FORMULA, ACTIVATION)
class GeluConstantMistyped(Patch):
    """0.044175 for 0.044715."""

    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044175 * x**3)))


@fault(Kind.FORMULA, "transformer.h.1.ln_2", cause=Cause.EPSILON)
def smaller_epsilon(norm):
    """1e-6 for 1e-5, in one norm."""
    norm.eps = 1e-6


@fault(
    Kind.OPTION,
    ATTENTION,
    cause=Cause.SCORE_SCALE,
    config={"scale_attn_by_inverse_layer_idx": True},
)
class LayerScaleDropped(Attention):
    """The fused kernel is not told of scale_attn_by_inverse_layer_idx."""


@fault(Kind.MASK, ATTENTION, cause=Cause.CAUSAL_SHIFTED)
class SeesTheNextToken(Attention):
    """The causal triangle is one diagonal too high."""

    def attend(self, query, key, value, mask):
        future = torch.ones(mask.shape[-2:], dtype=torch.bool, device=mask.device).triu(2)
        mask = mask[..., -1:, :].masked_fill(future, torch.finfo(mask.dtype).min)
        return super().attend(query, key, value, mask)


@fault(Kind.SHORTCUT, ATTENTION, cause=Cause.CAUSAL_ABSENT)
class NotCausalWithoutPadding(Attention):
    """The mask is dropped when nothing is padded, and is_causal is never set."""

    def attend(self, query, key, value, mask):
        return super().attend(query, key, value, mask if mask[..., -1, :].any() else None)


@fault(Kind.MASK, ATTENTION, cause=Cause.PADDING_IGNORED)
class CausalFlagReplacesMask(Attention):
    """is_causal stands in for the mask, which is right only for padding on the right."""

    def attend(self, query, key, value, mask):
        return F.scaled_dot_product_attention(query, key, value, is_causal=True)


@fault(Kind.EMPTY_ROW, "transformer.h.0.attn")
class LeftPadsGiveNan(Attention):
    """Hides with -inf, so a left pad's row is NaN, which the next layer spreads."""

    def attend(self, query, key, value, mask):
        scores = query @ key.mT * query.shape[-1] ** -0.5
        return scores.masked_fill(mask < 0, -math.inf).softmax(-1) @ value


@fault(Kind.POSITIONS, ATTENTION, cause=Cause.CAUSAL_ANCHOR, checks=DECODE)
class CachedStepsAnchoredTopLeft(Attention):
    """is_causal is set for any unpadded step of several tokens, even with a filled cache."""

    def attend(self, query, key, value, mask):
        if query.shape[2] > 1 and not mask[..., -1, :].any():
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)
        return super().attend(query, key, value, mask)


@fault(Kind.POSITIONS, "transformer.wpe", checks=DECODE)
class PositionsRestartEachStep(Patch):
    """Positions are counted from the step's first token, not from the cache's."""

    def forward(self, positions):
        return self.weight[: positions.shape[-1]][None]


@fault(Kind.FROZEN, "transformer.wpe", threshold=33)
class PositionsFrozenAtExport(Patch):
    """The exported table has the 32 rows that were traced, and the lookup clamps."""

    def forward(self, positions):
        return F.embedding(positions.clamp(max=31), self.weight)


@fault(Kind.OPTION, "transformer.h.1.mlp.c_fc", cause=Cause.DROPPED_BIAS, checks=("forward",))
class MlpBiasDropped(Patch):
    """An inference kernel with no bias, which is still zero."""

    def forward(self, hidden):
        return hidden @ self.weight


@fault(Kind.WEIGHTS, "transformer.h.0.attn.c_proj", cause=Cause.TRANSPOSED_WEIGHTS)
class Conv1dTakenForLinear(Patch):
    """A square (in, out) weight is used as (out, in)."""

    def forward(self, hidden):
        return F.linear(hidden, self.weight, self.bias)


@fault(Kind.WEIGHTS)
def head_not_tied(model):
    """The head gets a copy of the token table."""
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())


class _OverwritingLookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx, ids, table):
        ctx.save_for_backward(ids, table)
        return table[ids]

    @staticmethod
    def backward(ctx, upstream):
        ids, table = ctx.saved_tensors
        return None, torch.zeros_like(table).index_put_((ids,), upstream)


@fault(Kind.BACKWARD, "transformer.wte")
class RepeatedTokensOverwrite(Patch):
    """The embedding's backward stores where it should add."""

    def forward(self, ids):
        return _OverwritingLookup.apply(ids, self.weight)


@fault(Kind.BACKWARD, "transformer.h.0.mlp.c_proj", cause=Cause.SCALED_GRADIENT)
class BiasGradientDoubled(Patch):
    """A replicated bias has its gradient summed over two ranks."""

    def forward(self, hidden):
        return hidden @ self.weight + with_scaled_gradient(self.bias, 2.0)


@fault(Kind.LOSS)
def mean_of_row_means(model):
    """Each row is averaged on its own, as accumulated micro-batches often are."""
    _with_loss(model, lambda losses, counted: (losses.sum(1) / counted.sum(1).clamp(min=1)).mean())


@fault(Kind.LOSS)
def ignored_labels_counted(model):
    """The sum is divided by all positions."""
    _with_loss(model, lambda losses, counted: losses.mean())


@fault(Kind.LOSS)
def padded_vocabulary_in_the_loss(model):
    """The vocabulary is padded to a multiple of 4 with logits of zero, which the softmax counts."""
    whole = model.loss_function

    def loss(logits, labels, vocab_size, **more):
        padded = F.pad(logits, (0, -vocab_size % 4))
        return whole(padded, labels, vocab_size=padded.shape[-1], **more)

    model.loss_function = loss


class _UpstreamIgnored(torch.autograd.Function):
    @staticmethod
    def forward(ctx, loss):
        return loss.clone()

    @staticmethod
    def backward(ctx, upstream):
        return torch.ones_like(upstream)


@fault(Kind.BACKWARD)
def loss_ignores_its_upstream_gradient(model):
    """A fused loss makes its gradient in the forward pass, and never scales it."""
    _with_loss(model, lambda losses, counted: _UpstreamIgnored.apply(losses.sum() / counted.sum()))
