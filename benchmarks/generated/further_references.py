"""A further 50 references, chosen without running parity. Their inputs are model-written."""

from collections.abc import Callable
from types import SimpleNamespace

import torch
from torch import Tensor

from benchmarks.generated.inputs import SIZES, Draw
from benchmarks.generated.references import (
    WIDTH,
    Args,
    Reference,
    at,
    config,
    decomposition,
    from_module,
    in_model,
    liger,
    preferences,
    ref,
    tensors,
)


def _layer(path: str, init: Callable[[], Args], args: Callable[[Draw], Args]) -> Reference:
    return Reference(path.partition(":")[2], path, args, init=init)


def _rms_norm_backward(d: Draw) -> Args:
    x = d.x("btd")
    rstd = (x.square().mean(-1, keepdim=True) + 1e-6).rsqrt()
    return d.x("btd"), x, d.shape("d"), rstd, d.pick(d.x("d"), None), [True] * 2


def _batch_norm(d: Draw) -> Args:
    affine = d.pick((d.x("c"), d.x("c")), (None, None))
    running = d.x("c").detach(), d.weight("c")
    return d.x("bct"), *affine, *running, d.pick(True, False), d.pick(0.1, 0.5), 1e-5, True


def _group_norm(d: Draw) -> Args:
    affine = d.pick(d.x("R"), None), d.pick(d.x("R"), None)
    return d.x("bRt"), *affine, *d.shape("bRt"), d.pick(4, 1, 8), d.pick(1e-5, 1e-3)


def _nll_loss_backward(d: Draw) -> Args:
    labels, weight = d.labels("n", -100), d.pick(d.weight("c"), None)
    kept = labels[labels >= 0]
    total = torch.tensor(float(len(kept))) if weight is None else weight[kept].sum()
    reduction = d.pick(1, 0, 2)
    upstream = d.x("" if reduction else "n")
    return upstream, d.x("nc").log_softmax(-1), labels, weight, reduction, -100, total


def _label_sets(d: Draw) -> Tensor:
    """Each row lists distinct classes, and -1 ends the list."""
    ended = torch.arange(d.sizes["c"]) > d.labels("n1")
    return d.normal(d.shape("nc")).argsort(-1).masked_fill(ended, -1)


def _lstm(d: Draw) -> Args:
    weight, bias = d.x("WR") * SIZES["R"] ** -0.5, d.pick(d.x("W"), None)
    return d.x("1nW"), d.x("1nR"), d.x("1nR"), weight, bias, d.pick(None, d.x("HR")), 2


def _gru(d: Draw) -> Args:
    gates, weight, bias = (torch.cat(tensors(a, a, a)(d)) for a in ("Rn", "RR", "R"))
    hidden = d.x("1nR")
    return gates.T.contiguous(), hidden, None, None, weight * SIZES["R"] ** -0.5, d.pick(bias, None)


def _quantise(d: Draw) -> Args:
    x = d.x("nd").detach()
    scales = (x.abs().amax(-1, keepdim=True) / d.pick(127, 200)).clamp(min=1e-4)
    return x, scales, d.labels("n1") * d.pick(0, 1), -128, 127, torch.int8


def _dequantise(d: Draw) -> Args:
    codes = torch.randint(-8, 8, d.shape("nW"), generator=d.generator, dtype=torch.int8)
    zeros = d.pick((d.labels("nH") % 8).int(), None)
    return codes, d.weight("nH"), zeros, -8, 7, torch.int8, WIDTH // SIZES["H"], d.dtype


def _experts(d: Draw) -> Args:
    chosen = d.normal(d.shape("tH")).topk(SIZES["K"]).indices
    return d.x("tW"), chosen, d.x("tK").softmax(-1)


def _boxes(d: Draw, axes: str) -> Tensor:
    corner = d.x(axes).sigmoid() / 2
    return torch.cat([corner, corner + 0.05 + d.x(axes).sigmoid() * 0.45], -1)


def _deformable(d: Draw) -> Args:
    shapes = [(4, 6), (2, 4)]  # Two levels, with W pixels in all.
    where, weights = d.x("bnhKHK").sigmoid(), d.x("bnhR").softmax(-1).unflatten(-1, (2, 4))
    starts = torch.tensor([0, 24])
    return d.x("bWhe"), torch.tensor(shapes), shapes, starts, where, weights, 64


def _delta_rule(d: Draw) -> Args:
    q, k = (torch.nn.functional.normalize(d.x("btKe"), dim=-1) for _ in "qk")
    gates = d.log_probabilities("btH"), d.x("btH").sigmoid()
    return q, k, d.x("btHe"), *gates, d.pick(None, d.x("bHee"))


def _selective_scan(d: Draw) -> Args:
    optional = (d.pick(d.x(axes), None) for axes in ("e", "bet", "e"))
    return *tensors("bet", "bet")(d), -d.x("en").exp(), d.x("bnt"), d.x("bnt"), *optional, True


def _chunk_scan(d: Draw) -> Args:
    head = d.x("btHe"), d.x("btH"), -d.x("H").exp(), d.x("btKn"), d.x("btKn"), d.pick(8, 4, 16)
    return *head, d.pick(d.x("H"), None), d.pick(d.x("H"), None), d.pick(None, d.x("bHen")), True


def _mlstm(d: Draw) -> Args:
    return tensors("bhe", "bhe", "bhe", "bh1", "bh1", "bhee", "bhe", "bh1")(d)


def _distillation(d: Draw) -> Args:
    return d.x("nc"), d.x("nc").detach()


def _policy(d: Draw) -> Args:
    logits = torch.cat([d.x("btc"), d.x("b1c")], 1)
    old, advantages = d.log_probabilities("bt").detach(), d.x("b").detach()
    return logits, old, d.labels("bt"), advantages, d.pick(0.1, 0.0), d.pick(None, d.bits("bt"))


_CODES, _WORDS = [0, 2], ["none", "sum"]
_QUANTISED = "torch.ao.quantization.fx._decomposed:"
_DISTILLED = "liger_kernel.chunked_loss.{}_loss:LigerFusedLinear{}Function.distillation_loss_fn"
_PREFERRED = ["hinge", "nca_pair", "robust", "bco_pair", "sppo_hard", "apo_zero", "apo_down"]

# fmt: off
FURTHER = [
    # Norms
    decomposition("_fused_rms_norm_backward", _rms_norm_backward),
    decomposition("native_batch_norm_helper", _batch_norm),
    decomposition("_weight_norm_interface", tensors("nd", "n1")),
    at("torch._refs:native_group_norm", _group_norm),
    at(in_model("qwen3_next", "l2norm"), tensors("bthe"), dim=[1], eps=[1e-3]),
    _layer(in_model("patchtst", "PatchTSTStdScaler"), config("patchtst"),
           lambda d: (d.x("btc"), d.pick(torch.ones(d.shape("btc")), d.bits("btc")))),
    # Activations and gates
    decomposition("hardsigmoid", tensors("nd")),
    decomposition("_prelu_kernel_backward", tensors("nd", "nd", "1d")),
    decomposition("log_sigmoid_backward", lambda d: (d.x("nd"), d.x("nd"), torch.empty(0))),
    at("torch._refs:logaddexp", tensors("nd", "nd")),
    at(in_model("gpt_oss", "GptOssExperts._apply_gate"),
       lambda d: (SimpleNamespace(alpha=1.702, limit=7.0), d.x("tW")), "gpt_oss_swiglu"),
    at(in_model("gemma3n", "Gemma3nTextMLP._gaussian_topk"),
       lambda d: (SimpleNamespace(std_multiplier=torch.tensor(1.640625)), d.x("btd")),
       "gaussian_topk"),
    at(in_model("vits", "fused_add_tanh_sigmoid_multiply"),
       lambda d: (d.x("bWt"), d.x("bWt"), WIDTH // 2)),
    from_module(in_model("efficientnet", "EfficientNetSqueezeExciteLayer"),
                lambda: (*config("efficientnet")(), WIDTH, WIDTH), "bWnc"),
    # Losses
    decomposition("_nll_loss_backward", _nll_loss_backward),
    decomposition("soft_margin_loss", lambda d: (d.x("nd"), d.signs("nd")), reduction=_CODES),
    decomposition("multilabel_margin_loss_forward",
                  lambda d: (d.x("nc"), _label_sets(d), d.pick(1, *_CODES))),
    ref("_triplet_margin_with_distance_loss", tensors("nd", "nd", "nd"),
        margin=[0.3], swap=[True], reduction=_WORDS),
    ref("margin_ranking_loss", lambda d: (d.x("d"), d.x("d"), d.signs("d")),
        margin=[0.5], reduction=_WORDS),
    _layer(in_model("wav2vec2", "AMSoftmaxLoss"), lambda: (WIDTH, SIZES["c"]),
           lambda d: (d.x("nW"), d.labels("n") % SIZES["c"])),
    at("transformers.loss.loss_for_object_detection:generalized_box_iou",
       lambda d: (_boxes(d, "nK"), _boxes(d, "tK"))),
    liger("DPO", lambda d: (*preferences(d), *(d.log_probabilities("n").detach() for _ in "cr")),
          loss_type=_PREFERRED, label_smoothing=[0.1]),
    at(_DISTILLED.format("jsd", "JSD"),
       lambda d: (*_distillation(d), d.pick(0.5, 0.0, 0.1, 1.0), d.labels("n", -100)),
       "jsd_loss", ignore_index=[0]),
    at(_DISTILLED.format("cosine_similarity", "CosineSimilarity"),
       lambda d: (*_distillation(d), d.labels("n", -100), d.pick(-100, None)),
       "cosine_loss", beta=[0.5]),
    at("liger_kernel.chunked_loss.grpo_loss:sapo_loss_fn",
       lambda d: ((0.2 * d.x("bt")).exp(), d.pick(1.0, 1.05, 3.0))),
    at("fla.modules.grpo.ops:grpo_loss_torch", _policy, save_kl=[True]),
    # Attention and rotary embedding
    at(in_model("deepseek_v3", "apply_rotary_pos_emb_interleave"),
       lambda d: (d.x("bHtE"), d.x("b1tE"), *d.rotation("btE", 2))),
    _layer(in_model("deformable_detr", "MultiScaleDeformableAttention"), tuple,
           _deformable),
    at("fla.ops.retention.naive:naive_retention", tensors("bhte", "bhte", "bhte")),
    at("fla.ops.attnres.naive:naive_attnres",
       lambda d: (d.x("d"), list(tensors("btd", "btd", "btd")(d)), d.x("d")),
       rms_eps=[1e-3], scale=[0.25], return_weights=[True]),
    at("fla.ops.utils.sinkhorn.naive:naive_sinkhorn", tensors("thh"), num_iters=[1, 5]),
    # Routers and experts
    at(in_model("switch_transformers", "router_z_loss_func"), tensors("btn")),
    at(in_model("phimoe", "sparsemixer"), lambda d: (d.x("tR"), d.pick(0.01, 0.2), False)),
    from_module(in_model("ernie4_5_moe", "Ernie4_5_MoeTopKRouter"),
                config("ernie4_5_moe", moe_num_experts=8, moe_k=2), "tW"),
    _layer(in_model("mixtral", "MixtralExperts"), config("mixtral", num_local_experts=4),
           _experts),
    # Recurrences and scans
    decomposition("lstm_cell", _lstm),
    decomposition("gru_cell", _gru),
    at(in_model("qwen3_next", "causal_conv1d_fn"),
       lambda d: (d.x("bet"), d.x("eH"), d.pick(d.x("e"), None)),
       activation=["silu"], dilation=[2]),
    at(in_model("qwen3_next", "torch_recurrent_gated_delta_rule"), _delta_rule,
       output_final_state=[True], use_qk_l2norm_in_kernel=[True]),
    at(in_model("mamba", "mamba_selective_scan"), _selective_scan, return_last_state=[True]),
    at(in_model("mamba2", "mamba2_chunk_scan"), _chunk_scan,
       dt_limit=[(0.01, 1.0)], return_final_states=[True]),
    at(in_model("rwkv", "rwkv_linear_attention_cpu"), tensors("e", "e", "bte", "bte"),
       return_state=[True]),
    at(in_model("xlstm", "mlstm_recurrent_step_native"), _mlstm, eps=[1e-3]),
    # Pooling and resampling
    decomposition("adaptive_avg_pool2d",
                  lambda d: (d.x("bhct"), d.pick((4, 5), (1, 1), (5, 4), (7, 7)))),
    decomposition("_upsample_linear", lambda d: (
        d.x("bhnc"), d.pick([16, 20], [5, 7], [11, 13]), d.pick(False, True), [None, None])),
    decomposition("_grid_sampler_2d", lambda d: (d.x("bhnc"), d.x("bHRK").tanh() * d.pick(1, 1.5)),
                  interpolation_mode=[1, 2], padding_mode=[1, 2], align_corners=[True]),
    at(in_model("qwen2_5_omni", "AttentiveStatisticsPooling._compute_statistics"),
       lambda d: (SimpleNamespace(eps=1e-12), d.x("bet"), d.x("bet").softmax(-1)),
       "statistics_pooling"),
    # Quantisation
    at(_QUANTISED + "_choose_qparams_per_token_asymmetric_impl",
       lambda d: (d.x("nd").detach(), torch.int8), "choose_qparams_per_token"),
    at(_QUANTISED + "quantize_per_token", _quantise),
    at(_QUANTISED + "dequantize_per_channel_group", _dequantise),
]
# fmt: on
