"""Pretrained models in bfloat16, with one module of one middle layer running a kernel.

Trained weights have outlier channels and attention sinks, which random weights lack, and the
rounding of all the other layers hides a small fault. `error_at_module` says how small each is.
"""

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from benchmarks.field.entries import Entry, Sides
from benchmarks.field.kernels import Kernel

TEXT = (
    "The lighthouse keeper climbed the stairs every evening, just before the sun went down. He "
    "cleaned the lens, wound the clockwork and wrote the weather in a small green book. In thirty "
    "years the lamp had failed only once, and he still remembered the ship that nearly ran aground."
)
NUM_TOKENS = 48
IMAGE_SIZE = 112

# What the kernels compute. Each is correct with its defaults; a keyword plants a fault.


def norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    *,
    eps: float,
    count: int | None = None,
    skipped: int = 0,
    constant_variance: bool = False,
) -> Tensor:
    """LayerNorm, or RMSNorm if there is no bias."""
    width = x.shape[-1]
    if bias is not None:
        x = x - x.mean(-1, keepdim=True)
    variance = x[..., : width - skipped].square().sum(-1, keepdim=True) / (count or width)
    if constant_variance:
        variance = variance.detach()
    output = x * torch.rsqrt(variance + eps) * weight
    return output if bias is None else output + bias


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    *,
    scale_width: int | None = None,
    window: int | None = None,
    leaky_tile: int | None = None,
    skipped: int = 0,
    softcap: float | None = None,
    misrouted_head: int | None = None,
) -> Tensor:
    """Takes and returns [batch, head, position, feature]. `mask` is added to the scores."""
    num_heads, length, width = query.shape[1:]
    kv_head = torch.arange(num_heads) // (num_heads // key.shape[1])
    if misrouted_head is not None:
        kv_head[misrouted_head] = misrouted_head % key.shape[1]
    scores = query @ key[:, kv_head].mT / math.sqrt(scale_width or width)
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    position = torch.arange(length)
    distance = position[:, None] - position
    if mask is not None:
        if leaky_tile is not None:
            mask = mask.masked_fill((distance == -1) & (position % leaky_tile == 0), 0)
        scores = scores + mask
    if window is not None:
        scores = scores.masked_fill(distance.abs() >= window, -math.inf)
    scores = scores.masked_fill(position >= length - skipped, -math.inf)
    return scores.softmax(-1) @ value[:, kv_head]


Activation = Callable[[Tensor], Tensor]


def _gated_mlp(
    x: Tensor, gate: Tensor, up: Tensor, down: Tensor, *, activation: Activation, skipped: int = 0
) -> Tensor:
    return _linear(activation(F.linear(x, gate)) * F.linear(x, up), down, None, skipped)


def _mlp(x: Tensor, *weights: Tensor, activation: Activation, skipped: int = 0) -> Tensor:
    up, up_bias, down, down_bias = weights
    return _linear(activation(F.linear(x, up, up_bias)), down, down_bias, skipped)


def _transposed_mlp(x: Tensor, *weights: Tensor, **settings: Any) -> Tensor:
    return _mlp(x, *(weight.t() for weight in weights), **settings)


def _half_mlp(
    x: Tensor, weight: Tensor, bias: Tensor, *, activation: Activation, skipped: int = 0
) -> Tensor:
    return activation(_linear(x, weight, bias, skipped))


def _linear(x: Tensor, weight: Tensor, bias: Tensor | None, skipped: int) -> Tensor:
    kept = x.shape[-1] - skipped
    return F.linear(x[..., :kept], weight[:, :kept], bias)


def _tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


def _sigmoid_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


# The modules that call them. Each takes over the original's parameters, under the same names.


class KernelNorm(nn.Module):
    def __init__(self, original: Any, kernel: Kernel) -> None:
        super().__init__()
        self.weight = original.weight
        self.bias = getattr(original, "bias", None)
        self.kernel = kernel

    def forward(self, hidden_states: Tensor) -> Tensor:
        return self.kernel(hidden_states, self.weight, self.bias)


class KernelMlp(nn.Module):
    def __init__(self, original: Any, kernel: Kernel) -> None:
        super().__init__()
        for name, child in original.named_children():
            if hasattr(child, "weight"):
                self.add_module(name, child)
        self.kernel = kernel

    def forward(self, hidden_states: Tensor) -> Tensor:
        layers: list[Any] = list(self.children())
        weights = [w for layer in layers for w in (layer.weight, layer.bias) if w is not None]
        return self.kernel(hidden_states, *weights)


class KernelAttention(nn.Module):
    """The projections stay in torch. Like flash attention, it returns no attention weights."""

    def __init__(self, original: Any, kernel: Kernel) -> None:
        super().__init__()
        for name, child in original.named_children():
            if hasattr(child, "weight"):
                self.add_module(name, child)
        self.head_dim: int = getattr(original, "head_dim", None) or original.attention_head_size
        self.kernel = kernel

    def forward(
        self,
        hidden_states: Tensor,
        attention_mask: Tensor | None = None,
        position_embeddings: tuple[Tensor, Tensor] | None = None,
        **unused: Any,
    ) -> tuple[Tensor, None]:
        layers = dict(self.named_children())
        if "c_attn" in layers:
            projected = layers["c_attn"](hidden_states).chunk(3, -1)
        else:
            names = ("query", "key", "value") if "key" in layers else ("q_proj", "k_proj", "v_proj")
            projected = [layers[name](hidden_states) for name in names]
        query, key, value = (
            x.unflatten(-1, (-1, self.head_dim)).transpose(1, 2) for x in projected
        )
        if position_embeddings is not None:
            from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

            query, key = apply_rotary_pos_emb(query, key, *position_embeddings)
        output = self.kernel(query, key, value, attention_mask).transpose(1, 2).flatten(2)
        # BERT keeps its output projection in the next module.
        projection = layers.get("o_proj", layers.get("c_proj"))
        return (output if projection is None else projection(output)), None


WRAPPERS = {"norm": KernelNorm, "attention": KernelAttention, "mlp": KernelMlp}


@dataclass(frozen=True)
class Fault:
    #: Begins with the part that it is planted in: `norm`, `attention` or `mlp`.
    name: str
    summary: str
    #: Keywords for that part's function.
    settings: Mapping[str, Any]
    backward_only: bool = False


@dataclass(frozen=True, kw_only=True)
class Model:
    name: str
    repository: str
    #: The class of `transformers` that loads it.
    loader: str
    takes_images: bool = False
    layer: str
    #: For each part, its module within `layer` and the function that it computes.
    parts: Mapping[str, tuple[str, Callable[..., Tensor]]]
    faults: tuple[Fault, ...]


MODELS = (
    Model(
        name="smollm2",
        repository="HuggingFaceTB/SmolLM2-135M-Instruct",
        loader="AutoModelForCausalLM",
        layer="model.layers.17",
        parts={
            "norm": ("post_attention_layernorm", partial(norm, eps=1e-5)),
            "attention": ("self_attn", _attention),
            "mlp": ("mlp", partial(_gated_mlp, activation=F.silu)),
        },
        faults=(
            Fault("norm-count", "Divides by the padded width, 640, not 576.", {"count": 640}),
            Fault("norm-epsilon", "Epsilon is 1, not 1e-5.", {"eps": 1.0}),
            Fault("norm-tail", "The sum of squares omits the last 16 features.", {"skipped": 16}),
            Fault("attention-window", "Has a sliding window of 47.", {"window": 47}),
            Fault("attention-scale", "Scales for heads of 72, not 64.", {"scale_width": 72}),
            Fault(
                "attention-mask",
                "The last token of each tile of 16 also sees the next.",
                {"leaky_tile": 16},
            ),
            Fault(
                "attention-head-mapping",
                "One query head finds its key head by remainder, not by division.",
                {"misrouted_head": 5},
            ),
            Fault("mlp-activation", "Uses hard swish for SiLU.", {"activation": F.hardswish}),
            Fault("mlp-tail", "The down projection omits its last 4 terms.", {"skipped": 4}),
            Fault(
                "norm-backward",
                "The backward pass treats the mean square as a constant.",
                {"constant_variance": True},
                backward_only=True,
            ),
        ),
    ),
    Model(
        name="distilgpt2",
        repository="distilbert/distilgpt2",
        loader="AutoModelForCausalLM",
        layer="transformer.h.3",
        parts={
            "norm": ("ln_2", partial(norm, eps=1e-5)),
            "attention": ("attn", _attention),
            "mlp": ("mlp", partial(_transposed_mlp, activation=_tanh_gelu)),
        },
        faults=(
            Fault("norm-tail", "The variance omits the last 16 features.", {"skipped": 16}),
            Fault("attention-scale", "Scales for heads of 66, not 64.", {"scale_width": 66}),
            Fault("attention-last-key", "The loop over keys stops one short.", {"skipped": 1}),
            Fault(
                "mlp-activation", "Uses the sigmoid form of GELU.", {"activation": _sigmoid_gelu}
            ),
            Fault("mlp-tail", "The down projection omits its last 4 terms.", {"skipped": 4}),
            Fault(
                "attention-backward",
                "The backward pass scales for heads of 72, not 64.",
                {"scale_width": 72},
                backward_only=True,
            ),
        ),
    ),
    Model(
        name="minilm",
        repository="sentence-transformers/all-MiniLM-L6-v2",
        loader="AutoModel",
        layer="encoder.layer.3",
        parts={
            "norm": ("attention.output.LayerNorm", partial(norm, eps=1e-12)),
            "attention": ("attention.self", _attention),
            "mlp": ("intermediate", partial(_half_mlp, activation=F.gelu)),
        },
        faults=(
            Fault("norm-count", "Divides the variance by 383, not 384.", {"count": 383}),
            Fault("norm-epsilon", "Epsilon is 1e-2, not 1e-12.", {"eps": 1e-2}),
            Fault("attention-window", "Has a sliding window of 46.", {"window": 46}),
            Fault("attention-softcap", "Caps the scores softly at 30.", {"softcap": 30.0}),
            Fault("mlp-tail", "The projection omits its last term.", {"skipped": 1}),
            Fault(
                "mlp-backward",
                "The backward pass is that of the sigmoid form of GELU.",
                {"activation": _sigmoid_gelu},
                backward_only=True,
            ),
        ),
    ),
    Model(
        name="dinov2",
        repository="facebook/dinov2-small",
        loader="AutoModel",
        takes_images=True,
        layer="encoder.layer.6",
        parts={
            "norm": ("norm2", partial(norm, eps=1e-6)),
            "attention": ("attention", _attention),
            "mlp": ("mlp", partial(_mlp, activation=F.gelu)),
        },
        faults=(
            Fault("norm-epsilon", "Epsilon is 1e-4, not 1e-6.", {"eps": 1e-4}),
            Fault("attention-scale", "Scales for heads of 68, not 64.", {"scale_width": 68}),
            Fault("attention-last-key", "Reads 64 of the 65 keys.", {"skipped": 1}),
            Fault(
                "mlp-activation", "Uses the sigmoid form of GELU.", {"activation": _sigmoid_gelu}
            ),
            Fault("mlp-tail", "The down projection omits its last 2 terms.", {"skipped": 2}),
            Fault(
                "norm-backward",
                "The backward pass treats the variance as a constant.",
                {"constant_variance": True},
                backward_only=True,
            ),
        ),
    ),
)


def _inputs(model: Model) -> dict[str, Tensor]:
    if model.takes_images:
        return {"pixel_values": _smooth_image()}
    from transformers import AutoTokenizer

    tokenizer: Any = AutoTokenizer.from_pretrained(model.repository)
    tokens = tokenizer(TEXT, truncation=True, max_length=NUM_TOKENS, return_tensors="pt")
    return {"input_ids": tokens["input_ids"]}


def _smooth_image() -> Tensor:
    """Patches of colour, in the range of a normalised photograph."""
    coarse = torch.randn(1, 3, 6, 6, generator=torch.Generator().manual_seed(0))
    image: Tensor = F.interpolate(coarse, size=IMAGE_SIZE, mode="bicubic")
    return image.clamp(-2, 2).bfloat16()


def _make(model: Model, part: str, kernel: Kernel, path: str) -> Sides:
    import transformers

    reference = getattr(transformers, model.loader).from_pretrained(
        model.repository, dtype=torch.bfloat16, attn_implementation="eager"
    )
    reference.config.use_cache = False
    candidate = copy.deepcopy(reference)
    candidate.set_submodule(path, WRAPPERS[part](candidate.get_submodule(path), kernel))
    return Sides(reference.eval(), candidate.eval(), kwargs=_inputs(model))


def _entry(model: Model, part: str, fault: Fault | None = None) -> Entry:
    module, function = model.parts[part]
    path = f"{model.layer}.{module}"
    if fault is None:
        kernel = Kernel(function)
    elif fault.backward_only:
        kernel = Kernel(function, backward_of=partial(function, **fault.settings))
    else:
        kernel = Kernel(partial(function, **fault.settings))
    return Entry(
        name=f"trained/{model.name}-{fault.name if fault else f'{part}-sound'}",
        summary=fault.summary if fault else f"A correct {part} kernel.",
        make=partial(_make, model, part, kernel, path),
        fault=fault is not None,
        module=path,
    )


def _entries(model: Model) -> list[Entry]:
    sound = [_entry(model, part) for part in model.parts]
    return sound + [_entry(model, fault.name.partition("-")[0], fault) for fault in model.faults]


ENTRIES: tuple[Entry, ...] = tuple(entry for model in MODELS for entry in _entries(model))


def error_at_module(entry: Entry) -> float:
    """The error of the candidate's module, as a multiple of the error of the reference's module.

    Both get the inputs from the reference's run, and are measured against the reference's module in
    float64. An error is the root mean square, over rows, of each row's relative error. For a fault
    in the backward pass alone, the input's gradient is measured instead of the output.
    """
    sides: Any = entry.make()
    reference = sides.reference.get_submodule(entry.module)
    candidate = sides.candidate.get_submodule(entry.module)
    calls = []
    reference.register_forward_pre_hook(lambda _, *call: calls.append(call), with_kwargs=True)
    with torch.no_grad():
        sides.reference(*sides.args, **sides.kwargs)
    args, kwargs = calls[0]
    if not args:
        args = (kwargs.pop("hidden_states"),)

    measure = _output if candidate.kernel.backward_of is None else _input_gradient
    wide_call = tree_map_only(Tensor, _to_float64, (args, kwargs))
    oracle = measure(copy.deepcopy(reference).double(), *wide_call)
    candidate_error = _row_error(measure(candidate, args, kwargs), oracle)
    return candidate_error / _row_error(measure(reference, args, kwargs), oracle)


def _output(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    result = module(*args, **kwargs)
    output: Tensor = result[0] if isinstance(result, tuple) else result
    return output


def _input_gradient(module: nn.Module, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Tensor:
    x = args[0].detach().requires_grad_()
    output = _output(module, (x, *args[1:]), kwargs)
    upstream = torch.randn(output.shape, generator=torch.Generator().manual_seed(0)).bfloat16()
    gradient: Tensor = torch.autograd.grad(output, x, upstream.to(output.dtype))[0]
    return gradient


def _to_float64(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _row_error(value: Tensor, oracle: Tensor) -> float:
    relative = (value.double() - oracle).norm(dim=-1) / oracle.norm(dim=-1)
    return float(relative.detach().square().mean().sqrt())
