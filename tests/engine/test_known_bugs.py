"""Published bugs that must fail, and published false alarms that must not, by default settings.

A test of an upstream bug first shows it directly, and skips if the installed version has lost it.
"""

import copy
import math

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from transformers import DynamicCache, GPT2Config, GPT2LMHeadModel

import parity
from parity.models.fairseq_mha import install
from parity.models.fairseq_mha.real import load_fairseq
from parity.models.gpt2_lm.model import CACHE
from tests.engine.blocks import twin

VOCABULARY, WIDTH, LENGTH, PADS = 97, 32, 12, 4
HALVES = [torch.float16, torch.bfloat16]
SMALL_GPT2 = {"vocab_size": VOCABULARY, "n_layer": 1, "initializer_range": 0.2}

# Torch explains each layout that its flash kernel declines, and each mix of mask dtypes.
pytestmark = [pytest.mark.long, pytest.mark.filterwarnings("ignore::UserWarning")]


@pytest.fixture(autouse=True)
def seeded():
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def drawn(module):
    for weight in module.parameters():
        if weight.ndim > 1:
            nn.init.normal_(weight, std=0.2)
    return module.eval()


def padded(side):
    """True at the pads, which are in the second of two rows."""
    pads = torch.zeros(2, LENGTH, dtype=torch.bool)
    pads[1, slice(PADS) if side == "left" else slice(-PADS, None)] = True
    return pads


def require_bug(first, second):
    if (first - second).abs().max() < 1e-2:
        pytest.skip("the installed version no longer has this bug")


def failures(report):
    assert report.verdict == "fail", report.summary
    return report.cases[0].failures


def assert_passes(report):
    assert report.verdict == "pass", report.summary


def encoder(layers, *, nested=False, dropout=0.0):
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 64, dropout, batch_first=True)
    return drawn(nn.TransformerEncoder(layer, layers, enable_nested_tensor=nested))


class SlowPath(nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = copy.deepcopy(model)

    def forward(self, src, mask=None, src_key_padding_mask=None):
        before = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(False)
        try:
            return self.model(src, mask, src_key_padding_mask)
        finally:
            torch.backends.mha.set_fastpath_enabled(before)


def gpt2():
    config = GPT2Config(
        vocab_size=VOCABULARY,
        n_embd=WIDTH,
        n_layer=1,
        n_head=4,
        n_inner=64,
        n_positions=64,
        bos_token_id=None,
        eos_token_id=None,
        use_cache=False,
        attn_implementation="eager",
    )
    return drawn(GPT2LMHeadModel(config))


def held_to(backend):
    def attention(query, key, value, mask):
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(query, key, value, mask)

    return attention


def in_steps(model, argument):
    """Logits from a prefill and three single steps, with the cache passed as `argument`."""

    def decode(input_ids):
        cache = DynamicCache()
        steps = input_ids.split([input_ids.shape[1] - 3, 1, 1, 1], 1)
        return torch.cat([model(s, use_cache=True, **{argument: cache}).logits for s in steps], 1)

    return decode


class _FusedCrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, hidden, weight, labels, per_token):
        logits = hidden @ weight.T
        ctx.save_for_backward(hidden, weight, logits.softmax(-1) - F.one_hot(labels, len(weight)))
        ctx.per_token = per_token
        return F.cross_entropy(logits, labels, reduction="none")

    @staticmethod
    def backward(ctx, upstream):
        hidden, weight, gradient = ctx.saved_tensors
        gradient = gradient * (upstream[:, None] if ctx.per_token else upstream[0])
        return gradient @ weight, gradient.T @ hidden, None, None


class TestMustFail:
    def test_fast_path_reads_a_float_mask_as_flags(self):
        """pytorch#118628"""
        layer, positions = encoder(1).layers[0], torch.arange(LENGTH)
        args = torch.randn(2, LENGTH, WIDTH), -0.1 * (positions[:, None] - positions).abs()
        with torch.no_grad():
            require_bug(SlowPath(layer)(*args), layer(*args))
        (row,) = failures(parity.compare(SlowPath(layer), layer, args))
        assert row.kind == "output" and row.no_grad

    def test_fast_path_gives_nan_for_causal_left_padding(self):
        """pytorch#190486"""
        model, pads = encoder(2), padded("left")
        args = torch.randn(2, LENGTH, WIDTH), torch.ones(LENGTH, LENGTH).triu(1).bool(), pads
        with torch.no_grad():
            assert SlowPath(model)(*args).isfinite().all()
            if model(*args)[~pads].isfinite().all():
                pytest.skip("the installed version no longer has this bug")
        (row,) = failures(parity.compare(SlowPath(model), model, args))
        assert row.question == "finite" and row.no_grad

    def test_is_causal_anchors_cached_queries_top_left(self):
        """pytorch#144858"""

        def cached(query, key, value):
            queries, keys = query.shape[-2], key.shape[-2]
            visible = torch.ones(queries, keys, dtype=torch.bool).tril(keys - queries)
            return F.scaled_dot_product_attention(query, key, value, visible)

        def flagged(query, key, value):
            return F.scaled_dot_product_attention(query, key, value, is_causal=True)

        args = [torch.randn(2, 4, length, 8) for length in (3, LENGTH, LENGTH)]
        require_bug(cached(*args), flagged(*args))
        assert failures(parity.compare(cached, flagged, args))[0].kind == "output"

    @pytest.mark.parametrize("each_on_its_own", [True, False])
    def test_micro_batches_averaged_on_their_own(self, each_on_its_own):
        """transformers#34191, and its fix."""
        model, ids = gpt2(), torch.randint(VOCABULARY, (2, LENGTH))
        labels = ids.masked_fill(padded("right"), -100)

        def whole(input_ids, labels):
            return model(input_ids, labels=labels).loss

        def accumulated(input_ids, labels):
            rows = list(zip(input_ids.split(1), labels.split(1), strict=True))
            if each_on_its_own:
                return sum(model(row, labels=own).loss for row, own in rows) / len(rows)
            count = (labels[:, 1:] != -100).sum()
            return sum(model(row, labels=own, num_items_in_batch=count).loss for row, own in rows)

        report = parity.compare(whole, accumulated, (ids, labels))
        if each_on_its_own:
            assert any(row.kind == "param_grad" and row.relative > 0.1 for row in failures(report))
        else:
            assert_passes(report)

    @pytest.mark.parametrize("per_token", [False, True])
    def test_fused_loss_scales_by_the_first_upstream_gradient(self, per_token):
        """Liger-Kernel#968, and its fix."""
        head = drawn(nn.Linear(WIDTH, VOCABULARY, bias=False))
        report = parity.compare(
            lambda hidden, labels: F.cross_entropy(head(hidden), labels, reduction="none"),
            lambda hidden, labels: _FusedCrossEntropy.apply(hidden, head.weight, labels, per_token),
            (torch.randn(2 * LENGTH, WIDTH), torch.randint(VOCABULARY, (2 * LENGTH,))),
        )
        if per_token:
            assert_passes(report)
        else:
            assert {row.kind for row in failures(report)} == {"input_grad", "param_grad"}

    @pytest.mark.parametrize("fill", [torch.finfo(torch.float32).min, -1e9, -math.inf])
    def test_flash_backward_on_wholly_masked_rows(self, fill):
        sides = held_to(SDPBackend.MATH), held_to(SDPBackend.FLASH_ATTENTION)
        query, key, value = torch.randn(3, 2, 4, LENGTH, 8)
        hidden = padded("left")[:, None, None] | torch.ones(LENGTH, LENGTH).triu(1).bool()
        mask = torch.where(hidden, fill, 0.0)
        report = parity.compare(*sides, (query, key, value, mask))
        if fill == -math.inf:
            return assert_passes(report)
        value.requires_grad_()
        require_bug(
            *(torch.autograd.grad(f(query, key, value, mask).sum(), value)[0] for f in sides)
        )
        assert {row.kind for row in failures(report)} == {"input_grad"}
        return None

    @pytest.mark.parametrize(("mask", "verdict"), [("bool", "fail"), ("float", "pass")])
    def test_fairseq_adds_a_boolean_mask(self, mask, verdict):
        if not install.is_intact(install.FOLDER):
            pytest.skip(f"fairseq is not installed: {install.COMMAND}")
        module = drawn(load_fairseq().MultiheadAttention(WIDTH, 4))
        x, future = torch.randn(LENGTH, 2, WIDTH), torch.ones(LENGTH, LENGTH).triu(1).bool()
        require_bug(
            module(x, x, x, attn_mask=future)[0],
            module(x, x, x, attn_mask=future, incremental_state={})[0],
        )
        spec = {"model": "fairseq-mha", "reference": "fairseq", "candidate": "fairseq-manual"}
        report = parity.run({**spec, "inputs": {"attn_mask": mask}})
        assert report.verdict == verdict, report.summary

    def test_a_misnamed_cache_argument_is_not_agreement(self):
        model, ids = gpt2(), torch.randint(VOCABULARY, (2, LENGTH))
        require_bug(model(ids).logits, in_steps(model, "kv_cache")(ids))
        report = parity.compare(lambda ids: model(ids).logits, in_steps(model, "kv_cache"), (ids,))
        assert failures(report)[0].worst.index[1] >= LENGTH - 3


class TestMustNotBlameTheCandidate:
    @pytest.mark.parametrize("dtype", HALVES)
    def test_cached_products_round_differently(self, dtype):
        """transformers#25420"""
        model, ids = gpt2().to(dtype), torch.randint(VOCABULARY, (2, LENGTH))
        assert_passes(parity.compare(lambda ids: model(ids).logits, in_steps(model, CACHE), (ids,)))

    @pytest.mark.parametrize("dtype", HALVES)
    def test_float32_intermediates_are_closer_to_the_truth(self, dtype):
        """pytorch#159239 and #160730, with the fusion that a compiler makes written by hand."""

        def eager(x, y):
            return (F.silu(x) * y + x).square() - x * x

        def fused(x, y):
            return eager(x.float(), y.float()).to(x.dtype)

        args = tuple(torch.randn(2, 2, LENGTH, WIDTH).to(dtype))
        with pytest.raises(AssertionError):
            torch.testing.assert_close(fused(*args), eager(*args))
        assert_passes(parity.compare(eager, fused, args))

    def test_the_reference_overflows(self):
        """transformers#33317's mechanism: query and key biases of 120 in float16."""

        def eager(query, key, value):
            return (query @ key.mT * 8**-0.5).softmax(-1, dtype=torch.float32).to(value) @ value

        query, key, value = torch.randn(3, 2, 4, LENGTH, 8).half()
        args = query + 120, key + 120, value
        assert eager(*args).isnan().any()
        report = parity.compare(eager, F.scaled_dot_product_attention, args)
        assert_passes(report)
        assert any("reference is the side at fault" in note for note in report.cases[0].notes)

    @pytest.mark.parametrize("seed", range(3))
    def test_a_division_by_nearly_zero(self, seed):
        """pytorch#188432"""
        torch.manual_seed(seed)
        x = torch.randn(LENGTH, WIDTH)
        x[0] += 1e-5 - x[0].mean()

        def shares(x):
            return x / x.sum(-1, keepdim=True)

        def reordered(x):
            return x * sum(x.split(1, -1)).reciprocal()

        with pytest.raises(AssertionError):
            torch.testing.assert_close(reordered(x), shares(x))
        assert_passes(parity.compare(shares, reordered, (x,)))

    def test_outputs_in_different_layouts_get_one_upstream_gradient(self):
        """pytorch#133671"""
        sides = held_to(SDPBackend.MATH), held_to(SDPBackend.FLASH_ATTENTION)
        args = (*torch.randn(3, 2, LENGTH, 4, 8).transpose(2, 3), None)
        assert sides[0](*args).stride() != sides[1](*args).stride()
        assert_passes(parity.compare(*sides, args))

    def test_one_side_left_in_train_mode(self):
        """pytorch#158012"""
        model, x = encoder(1, dropout=0.1), torch.randn(2, LENGTH, WIDTH)
        training = copy.deepcopy(model).train()
        require_bug(model(x), training(x))
        assert_passes(parity.compare(model, twin(training), (x,)))

    @pytest.mark.parametrize("side", ["reference", "candidate"])
    def test_dropout_that_eval_mode_does_not_reach(self, side):
        """onnxruntime#4589"""

        def dropping(query, key, value):
            return F.scaled_dot_product_attention(query, key, value, dropout_p=0.1)

        sides = dict.fromkeys(("reference", "candidate"), F.scaled_dot_product_attention)
        args = tuple(torch.randn(3, 2, 4, LENGTH, 8))
        report = parity.compare(**{**sides, side: dropping}, args=args)
        assert report.verdict == "inconclusive"
        assert f"dropout is active on the {side}" in report.summary

    def test_padded_positions_differ(self):
        """FasterTransformer#373, with torch's own unpadded path."""
        model, pads = encoder(2, nested=True), padded("right")
        args = torch.randn(2, LENGTH, WIDTH), None, pads
        with torch.no_grad():
            require_bug(SlowPath(model)(*args)[pads], model(*args)[pads])
        report = parity.compare(SlowPath(model), model, args)
        assert_passes(report)
        assert report.cases[0].tensors[0].left_out == PADS * WIDTH

    @pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16"])
    def test_a_gradient_that_is_zero_in_exact_arithmetic(self, dtype):
        """peft#3599"""
        report = parity.run({"model": "bert-attention", "candidate": "sdpa", "dtype": dtype})
        (row,) = (row for row in report.cases[0].tensors if row.name == "self.key.bias")
        assert row.relative > 0.5
        assert_passes(report)

    def test_the_last_left_pad_predicts_the_first_real_token(self):
        model, pads = gpt2(), padded("left")
        fused, ids = copy.deepcopy(model), torch.randint(VOCABULARY, (2, LENGTH))
        fused.set_attn_implementation("sdpa")
        naive = {"attention_mask": (~pads).long(), "labels": ids.masked_fill(pads, -100)}
        require_bug(model(ids, **naive).loss, fused(ids, **naive).loss)
        spec = {"model": "gpt2-lm", "candidate": "sdpa", "inputs": {"padding": "left"}}
        assert_passes(parity.run({**spec, "config": SMALL_GPT2}))

    def test_our_decoding_really_uses_the_cache(self):
        """Were the argument swallowed, as above, the model would differ from itself."""
        spec = {"model": "gpt2-lm", "candidate": "sdpa", "checks": ["decode"]}
        assert_passes(parity.run({**spec, "config": SMALL_GPT2}))
