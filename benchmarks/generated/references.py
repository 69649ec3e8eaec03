"""Real references, by import path, with the input that their authors would test them on."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pkgutil import resolve_name
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import nn

from benchmarks.generated.inputs import SIZES, Draw

Args = tuple[Any, ...]
WIDTH = SIZES["W"]


@dataclass(frozen=True)
class Reference:
    name: str
    path: str
    args: Callable[[Draw], Args]
    #: Other values of keywords that the ordinary input leaves at their defaults.
    options: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    #: For a module, its constructor's arguments.
    init: Callable[[], Args] | None = None

    def function(self) -> Callable[..., Any]:
        found: Any = resolve_name(self.path)
        # With `kernels` installed, transformers hides a replaceable function inside a module.
        if isinstance(found, nn.Module):
            found = inspect.unwrap(inspect.getclosurevars(found.forward).nonlocals["func"])
        function: Callable[..., Any] = found.forward if self.init else found
        return function

    def module(self) -> nn.Module | None:
        if self.init is None:
            return None
        with torch.random.fork_rng():
            torch.manual_seed(0)
            module: nn.Module = resolve_name(self.path)(*self.init())
            # A router leaves this to its model, whose `initializer_range` is 0.02.
            if "Router" in self.path:
                nn.init.normal_(module.get_parameter("weight"), std=0.02)
            if "Experts" in self.path:  # So do experts.
                for weight in module.parameters():
                    nn.init.normal_(weight, std=0.02)
        return module.eval()


def at(path: str, args: Callable[[Draw], Args], name: str = "", **options: Any) -> Reference:
    return Reference(name or path.partition(":")[2], path, args, options)


def decomposition(name: str, args: Callable[[Draw], Args], **options: Any) -> Reference:
    return at(f"torch._decomp.decompositions:{name}", args, **options)


def ref(name: str, args: Callable[[Draw], Args], **options: Any) -> Reference:
    return at(f"torch._refs.nn.functional:{name}", args, **options)


def in_model(model: str, name: str) -> str:
    return f"transformers.models.{model}.modeling_{model}:{name}"


def from_module(path: str, init: Callable[[], Args], *axes: str, **options: Any) -> Reference:
    return Reference(path.partition(":")[2], path, tensors(*axes), options, init)


def liger(loss: str, args: Callable[[Draw], Args], **options: Any) -> Reference:
    path = f"liger_kernel.chunked_loss.{loss.lower()}_loss:LigerFusedLinear{loss}Function"
    return at(f"{path}.preference_loss_fn", args, f"{loss.lower()}_loss", beta=[0.5], **options)


def tensors(*axes: str) -> Callable[[Draw], Args]:
    return lambda d: tuple(map(d.x, axes))


def config(model: str, **sizes: Any) -> Callable[[], Args]:
    heads = {"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 48}
    return lambda: (transformers.AutoConfig.for_model(model, hidden_size=WIDTH, **heads, **sizes),)


def _attention(d: Draw) -> Args:
    layer = SimpleNamespace(head_dim=SIZES["E"], num_key_value_groups=2, training=False)
    return layer, d.x("bHtE"), d.x("bKtE"), d.x("bKtE"), d.pick(d.causal_mask(), None)


def preferences(d: Draw) -> Args:
    targets = d.labels("nt").repeat(2, 1)
    return d.log_probabilities("n"), d.log_probabilities("n"), targets


def _layer_norm_backward(d: Draw) -> Args:
    x = d.x("btd")
    variance, mean = torch.var_mean(x, -1, correction=0, keepdim=True)
    weight, rstd = d.pick(d.x("d"), None), (variance + 1e-5).rsqrt()
    return d.x("btd"), x, d.shape("d"), mean, rstd, weight, d.x("d"), [True] * 3


def _group_norm_backward(d: Draw) -> Args:
    x = d.x("bRt")
    variance, mean = torch.var_mean(x.view(len(x), 4, -1), -1, correction=0)
    rstd = (variance + 1e-5).rsqrt()
    return d.x("bRt"), x, mean, rstd, d.x("R"), *d.shape("bRt"), 4, [True] * 3


def _batch_norm_backward(d: Draw) -> Args:
    x = d.x("bct")
    variance, mean = torch.var_mean(x, (0, 2), correction=0)
    saved = d.x("c").detach(), d.weight("c"), mean, (variance + 1e-5).rsqrt()
    return d.x("bct"), x, d.x("c"), *saved, d.pick(True, False), 1e-5, [True] * 3


_ONE, _TWO = tensors("nd"), tensors("nd", "nd")
_CODES, _WORDS = [0, 2], ["none", "sum"]
_ACTIVATION, _DETECTION = (
    "transformers.activations:",
    "transformers.loss.loss_for_object_detection:",
)

# fmt: off
TUNING = [
    decomposition("silu_backward", _TWO),
    decomposition("hardswish", _ONE),
    decomposition("softplus_backward", lambda d: (*_TWO(d), d.pick(1.0, 2.0), d.pick(20.0, 5.0))),
    decomposition("smooth_l1_loss", _TWO, reduction=_CODES, beta=[0.1, 2.0]),
    decomposition("_log_softmax", lambda d: (d.x("nd"), d.pick(-1, 0), False)),
    decomposition("native_layer_norm_backward", _layer_norm_backward),
    ref("gelu", _ONE, approximate=["tanh"]),
    ref("hinge_embedding_loss", lambda d: (d.x("nd"), d.signs("nd")),
        margin=[0.3], reduction=_WORDS),
    from_module(in_model("llama", "LlamaRMSNorm"), lambda: (WIDTH,), "btW"),
    from_module(in_model("llama", "LlamaMLP"), config("llama"), "btW"),
    from_module(in_model("mixtral", "MixtralTopKRouter"), config("mixtral"), "btW"),
    at(in_model("llama", "eager_attention_forward"), lambda d: (*_attention(d), d.pick(0.25, 1.0)),
       "llama_attention"),
    at(_DETECTION + "dice_loss", lambda d: (d.x("nd"), d.bits("nd"), d.sizes["n"])),
    liger("CPO", preferences, label_smoothing=[0.1]),
    at("fla.ops.hgrn.naive:naive_recurrent_hgrn",
       lambda d: (d.x("btd"), d.log_probabilities("btd"), d.pick(d.x("bd"), None)),
       output_final_state=[True]),
]

HELD_OUT = [
    decomposition("gelu_backward", _TWO, approximate=["tanh"]),
    decomposition("mish_backward", _TWO),
    decomposition("hardswish_backward", _TWO),
    decomposition("elu_backward", lambda d: (
        d.x("nd"), d.pick(1.0, 0.5), d.pick(1.0, 2.0), d.pick(1.0, 0.5), d.pick(False, True),
        d.x("nd"))),
    decomposition("glu_backward", lambda d: (d.x("nE"), d.x("nW"), -1)),
    decomposition("logit_backward", lambda d: (d.x("nd"), d.x("nd").sigmoid()), eps=[1e-3, 0.2]),
    decomposition("huber_loss_backward",
                  lambda d: (d.x(""), *_TWO(d), d.pick(1, 2), d.pick(1.0, 0.3, 2.0))),
    decomposition("binary_cross_entropy_backward",
                  lambda d: (d.x(""), d.x("nd").sigmoid(), d.bits("nd"), d.weight("d")),
                  reduction=[2]),
    decomposition("_softmax_backward_data",
                  lambda d: (d.x("nd"), d.x("nd").softmax(-1), -1, d.dtype)),
    decomposition("native_group_norm_backward", _group_norm_backward),
    decomposition("native_batch_norm_backward", _batch_norm_backward),
    decomposition("embedding_dense_backward", lambda d: (
        d.x("btd"), d.labels("bt"), d.sizes["c"], d.pick(-1, 0), d.pick(False, True))),
    decomposition("binary_cross_entropy", lambda d: (d.x("nd").sigmoid(), d.bits("nd")),
                  reduction=_CODES),
    decomposition("binary_cross_entropy_with_logits", lambda d: (
        d.x("nd"), d.bits("nd"), d.pick(d.weight("d"), None), d.pick(d.weight("d"), None)),
        reduction=_CODES),
    decomposition("_nll_loss_forward", lambda d: (
        d.x("nc").log_softmax(-1), d.labels("n", -100), d.pick(d.weight("c"), None),
        d.pick(1, *_CODES), -100)),
    decomposition("multi_margin_loss", lambda d: (d.x("nc"), d.labels("n")),
                  p=[2], margin=[0.3], reduction=_CODES),
    decomposition("log_sigmoid_forward", _ONE),
    decomposition("_euclidean_dist", tensors("nd", "td")),
    decomposition("addmm", tensors("c", "nd", "dc"), beta=[0, 0.5], alpha=[2.0]),
    ref("softplus", _ONE, beta=[0.5, 2.0], threshold=[5]),
    ref("elu", _ONE, alpha=[0.5], scale=[2.0], input_scale=[0.5]),
    ref("softshrink", _ONE, lambd=[0.1, 2.0]),
    ref("huber_loss", _TWO, reduction=_WORDS, delta=[0.3, 2.0]),
    ref("poisson_nll_loss", lambda d: (d.x("nd"), d.labels("nd").double()),
        log_input=[False], full=[True], reduction=_WORDS),
    at("torch._refs:logsumexp", lambda d: (d.x("nd"), d.pick(-1, 0)), keepdim=[True]),
    from_module(_ACTIVATION + "NewGELUActivation", tuple, "btd"),
    from_module(_ACTIVATION + "LaplaceActivation", tuple, "btd", mu=[0.0], sigma=[1.0]),
    from_module(in_model("dac", "Snake1d"), lambda: (WIDTH,), "bWt"),
    from_module(in_model("cohere", "CohereLayerNorm"), lambda: (WIDTH,), "btW"),
    from_module(in_model("zamba2", "Zamba2RMSNormGated"), lambda: (WIDTH, 8), "btW", "btW"),
    from_module(in_model("convnextv2", "ConvNextV2GRN"), lambda: (WIDTH,), "bhnW"),
    from_module(in_model("phi3", "Phi3MLP"), config("phi3"), "btW"),
    from_module(in_model("gpt_oss", "GptOssTopKRouter"), config("gpt_oss", num_local_experts=8),
                "tW"),
    from_module(in_model("deepseek_v3", "DeepseekV3TopkRouter"), config(
        "deepseek_v3", n_routed_experts=16, n_group=4, topk_group=2, num_experts_per_tok=4), "btW"),
    at(in_model("phi3", "apply_rotary_pos_emb"),
       lambda d: (d.x("bHtE"), d.x("bKtE"), *d.rotation("btR", 2)), "phi3_rotary"),
    at(in_model("gemma2", "eager_attention_forward"), _attention, "gemma2_attention",
       scaling=[0.1], softcap=[5.0, 50.0]),
    at(in_model("mixtral", "load_balancing_loss_func"),
       lambda d: (tensors("tR", "tR")(d), SIZES["R"]), top_k=[1, 4]),
    at("transformers.loss.loss_utils:ForCausalLMLoss",
       lambda d: (d.x("btc"), d.labels("bt", -100), d.sizes["c"]),
       num_items_in_batch=[7], ignore_index=[0]),
    at(_DETECTION + "sigmoid_focal_loss", lambda d: (d.x("nd"), d.bits("nd"), d.sizes["n"]),
       alpha=[-1.0, 0.0, 0.5], gamma=[1, 3]),
    liger("SimPO", preferences, gamma=[1.5], label_smoothing=[0.1]),
    liger("ORPO", preferences),
    liger("KTO", lambda d: (d.log_probabilities("n"), d.bits("n").bool(), d.labels("nt"),
                            d.pick(d.log_probabilities("n"), None))),
    at("liger_kernel.testing._op_helpers:pytorch_reference_rms_norm",
       lambda d: (d.x("btd"), d.x("d"), d.pick(1e-6, 1e-3)), "liger_rms_norm",
       offset=[1.0], casting_mode=["gemma", "none"]),
    at("fla.modules.norm.layernorm_gated:rms_norm_ref",
       lambda d: (d.x("btW"), d.x("W"), d.pick(d.x("W"), None), d.pick(d.x("btW"), None)),
       eps=[1e-3], group_size=[8], norm_before_gate=[False]),
    at("fla.ops.gla.naive:naive_recurrent_gla",
       lambda d: (*tensors("bthe", "bthe", "bthe")(d), d.log_probabilities("bthe")),
       output_final_state=[True]),
    at("fla.ops.based.naive:naive_parallel_based", tensors("bhte", "bhte", "bhte"),
       scale=[1.0], use_norm=[False]),
    at("fla.ops.forgetting_attn.naive:naive_forgetting_attn",
       lambda d: (*tensors("btHe", "btKe", "btKe")(d), d.log_probabilities("btH")),
       scale=[1.0], window_size=[4]),
    at("fla.ops.stickbreaking_attn.naive:naive_stickbreaking_attn",
       tensors("btHe", "btKe", "btKe"), scale=[1.0], attend_current=[True]),
]
# fmt: on


def is_installed(reference: Reference) -> bool:
    package = reference.path.partition(".")[0]
    return all(map(find_spec, ("fla", "einops") if package == "fla" else (package,)))
