# mypy: disable-error-code="import-untyped"
"""Optimisations as libraries really perform them: Triton, Liger, PEFT, transformers and torch.

All are sound except the two LoRA merges with a wrong scale. No Triton kernel runs in bfloat16,
because Triton's interpreter cannot compute in it.
"""

import copy
import math
import os
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.field.entries import Entry, Sides

# Triton reads this when it is first imported, and torch and transformers import it unasked.
os.environ["TRITON_INTERPRET"] = "1"

FLOAT32, FLOAT16, BFLOAT16 = torch.float32, torch.float16, torch.bfloat16
FORWARD_ONLY = {"checks": ["forward"]}


def _randn(*shape: int, dtype: torch.dtype) -> Tensor:
    return torch.randn(shape).to(dtype)


def _prepared(module: nn.Module, dtype: torch.dtype) -> Any:
    """Move the norms off their initial ones and zeros, which would hide a wrong fusion."""
    with torch.no_grad():
        for name, tensor in module.state_dict().items():
            if tensor.dim() == 1 and name.endswith(("weight", "running_var")):
                tensor.uniform_(0.5, 1.5)
            elif name.endswith(("bias", "running_mean")):
                tensor.normal_(std=0.1)
    return module.to(dtype).eval()


def _with_weights_of(reference: nn.Module, candidate: nn.Module) -> nn.Module:
    candidate.load_state_dict(copy.deepcopy(reference.state_dict()), assign=True)
    return candidate.eval()


def _overwrites(*names: str) -> dict[str, Any]:
    return {"contract": {"overwrites": list(names)}}


# Triton


def _softmax(x: Tensor) -> Tensor:
    return x.softmax(-1)


def _matmul(a: Tensor, b: Tensor) -> Tensor:
    return a @ b


def _causal_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    scores = query @ key.mT / math.sqrt(query.shape[-1])
    future = torch.ones(scores.shape[-2:], dtype=torch.bool).triu(1)
    return scores.masked_fill(future, -math.inf).softmax(-1) @ value


class TritonLayerNorm(nn.LayerNorm):
    def forward(self, input: Tensor) -> Tensor:
        from benchmarks.field.triton_kernels import LayerNormFunction

        function: Any = LayerNormFunction
        output: Tensor = function.apply(input, self.weight, self.bias, self.eps)
        return output


def _triton_softmax(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import softmax

    return Sides(_softmax, softmax, (3 * _randn(16, 781, dtype=dtype),), options=FORWARD_ONLY)


def _triton_layer_norm(dtype: torch.dtype) -> Sides:
    reference = _prepared(nn.LayerNorm(200), dtype)
    candidate = _with_weights_of(reference, TritonLayerNorm(200))
    return Sides(reference, candidate, (_randn(16, 200, dtype=dtype),))


def _triton_matmul(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import matmul

    args = (_randn(48, 200, dtype=dtype), _randn(200, 72, dtype=dtype))
    return Sides(_matmul, matmul, args, options=FORWARD_ONLY)


def _triton_attention(dtype: torch.dtype) -> Sides:
    from benchmarks.field.triton_kernels import causal_attention

    args = tuple(_randn(1, 2, 72, 32, dtype=dtype) for _ in range(3))
    return Sides(_causal_attention, causal_attention, args, options=FORWARD_ONLY)


# Liger


def _targets(count: int, num_classes: int) -> Tensor:
    targets = torch.randint(num_classes, (count,))
    targets[::5] = -100
    return targets


def _cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    return F.cross_entropy(logits, targets)


def _fused_cross_entropy(logits: Tensor, targets: Tensor) -> Tensor:
    from liger_kernel.ops import LigerCrossEntropyFunction

    loss: Tensor = LigerCrossEntropyFunction.apply(logits, targets, None)[0]
    return loss


def _on_dense_logits(logits: Tensor, targets: Tensor) -> Tensor:
    return _fused_cross_entropy(logits.contiguous(), targets)


def _liger_cross_entropy(dtype: torch.dtype, *, any_layout: bool = False) -> Sides:
    args = (2 * _randn(16, 500, dtype=dtype), _targets(16, 500))
    candidate = _fused_cross_entropy if any_layout else _on_dense_logits
    return Sides(_cross_entropy, candidate, args, options=_overwrites("logits"))


class HeadWithLoss(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.head = nn.Linear(64, 500, bias=False)

    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        return F.cross_entropy(self.head(hidden), targets)


class LigerHeadWithLoss(HeadWithLoss):
    def forward(self, hidden: Tensor, targets: Tensor) -> Tensor:
        from liger_kernel.transformers import LigerFusedLinearCrossEntropyLoss

        loss: Tensor = LigerFusedLinearCrossEntropyLoss()(self.head.weight, hidden, targets)
        return loss


def _liger_linear_cross_entropy(dtype: torch.dtype) -> Sides:
    reference = _prepared(HeadWithLoss(), dtype)
    candidate = _with_weights_of(reference, LigerHeadWithLoss())
    return Sides(reference, candidate, (_randn(16, 64, dtype=dtype), _targets(16, 500)))


def _liger_rms_norm(dtype: torch.dtype) -> Sides:
    from liger_kernel.ops import rms_norm
    from liger_kernel.transformers import LigerRMSNorm
    from transformers.models.llama.modeling_llama import LlamaRMSNorm

    from benchmarks.field.triton_kernels import rsqrt

    rms_norm.rsqrt = rsqrt
    reference = _prepared(LlamaRMSNorm(96), dtype)
    candidate = _with_weights_of(reference, LigerRMSNorm(96))
    args = (_randn(2, 8, 96, dtype=dtype),)
    return Sides(reference, candidate, args, options=_overwrites("upstream"))


def _liger_softmax(dtype: torch.dtype) -> Sides:
    from liger_kernel.transformers import LigerSoftmax

    return Sides(nn.Softmax(-1).eval(), LigerSoftmax().eval(), (3 * _randn(16, 200, dtype=dtype),))


# PEFT and transformers


def _llama(dtype: torch.dtype, attention: str = "eager") -> Any:
    from transformers import AutoConfig, AutoModelForCausalLM

    config = AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=64,
        intermediate_size=176,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        initializer_range=0.1,
        use_cache=False,
        attn_implementation=attention,
    )
    return AutoModelForCausalLM.from_config(config, dtype=dtype).eval()


def _lora_merge(dtype: torch.dtype, scale_error: float = 1.0) -> Sides:
    from peft import LoraConfig, get_peft_model
    from peft.tuners.lora import LoraLayer

    config = LoraConfig(r=8, lora_alpha=16, target_modules=["q_proj", "v_proj"])
    reference: Any = get_peft_model(_llama(dtype), config, autocast_adapter_dtype=False).eval()
    for name, parameter in reference.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.1)
    unmerged = copy.deepcopy(reference)
    for module in unmerged.modules():
        if isinstance(module, LoraLayer):
            module.scale_layer(scale_error)
    tokens = torch.randint(256, (2, 24))
    return Sides(reference, unmerged.merge_and_unload().eval(), kwargs={"input_ids": tokens})


def _sdpa(dtype: torch.dtype) -> Sides:
    reference = _llama(dtype)
    candidate = _with_weights_of(reference, _llama(dtype, "sdpa"))
    mask = torch.ones(2, 24, dtype=torch.long)
    mask[1, 17:] = 0
    inputs = {"input_ids": torch.randint(256, (2, 24)), "attention_mask": mask}
    return Sides(reference, candidate, kwargs=inputs)


def _experts(dtype: torch.dtype, implementation: str) -> Sides:
    from transformers import AutoConfig
    from transformers.models.mixtral.modeling_mixtral import MixtralSparseMoeBlock

    def block(experts: str) -> nn.Module:
        config = AutoConfig.for_model(
            "mixtral", hidden_size=64, intermediate_size=128, experts_implementation=experts
        )
        return MixtralSparseMoeBlock(config)

    reference = block("eager")
    for parameter in reference.parameters():
        nn.init.normal_(parameter, std=0.1)
    candidate = _with_weights_of(reference.to(dtype).eval(), block(implementation))
    return Sides(reference, candidate, (_randn(2, 24, 64, dtype=dtype),))


# torch


def _conv_norm(inputs: int, outputs: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(
        nn.Conv2d(inputs, outputs, 3, stride, padding=1, bias=False), nn.BatchNorm2d(outputs)
    )


class ResidualBlock(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.first = _conv_norm(channels, channels)
        self.second = _conv_norm(channels, channels)

    def forward(self, x: Tensor) -> Tensor:
        return F.relu(x + self.second(F.relu(self.first(x))))


class ResNet(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.stem = _conv_norm(3, 16)
        self.stages = nn.Sequential(
            ResidualBlock(16), _conv_norm(16, 32, stride=2), nn.ReLU(), ResidualBlock(32)
        )
        self.head = nn.Linear(32, 10)

    def forward(self, x: Tensor) -> Tensor:
        features = self.stages(F.max_pool2d(F.relu(self.stem(x)), 2))
        logits: Tensor = self.head(features.mean((2, 3)))
        return logits


def _fuse_conv_bn(dtype: torch.dtype) -> Sides:
    reference = _prepared(_conv_norm(16, 32), dtype)
    candidate = nn.Sequential(nn.utils.fuse_conv_bn_eval(*reference)).eval()
    return Sides(reference, candidate, (_randn(2, 16, 16, 16, dtype=dtype),))


def _fx_fusion(dtype: torch.dtype) -> Sides:
    from torch.fx.experimental.optimization import fuse

    reference = _prepared(ResNet(), dtype)
    return Sides(reference, fuse(reference).eval(), (_randn(4, 3, 32, 32, dtype=dtype),))


def _channels_last(dtype: torch.dtype, mode: str = "eval") -> Sides:
    reference = _prepared(ResNet(), dtype)
    candidate = copy.deepcopy(reference).to(memory_format=torch.channels_last)
    args = (_randn(4, 3, 32, 32, dtype=dtype),)
    return Sides(reference, candidate, args, options={"mode": mode})


class SplitConv(nn.Conv2d):
    """Adds up the convolutions of two halves of the input channels, as two devices would."""

    def forward(self, input: Tensor) -> Tensor:
        inputs, weights = input.chunk(2, dim=1), self.weight.chunk(2, dim=1)
        first = F.conv2d(inputs[0], weights[0], self.bias, padding=self.padding)
        return first + F.conv2d(inputs[1], weights[1], padding=self.padding)


def _split_convolution(dtype: torch.dtype) -> Sides:
    """Of six million activations, rounding can put one on the other side of a kink of ReLU6."""

    def block(convolution: type[nn.Conv2d]) -> nn.Module:
        return nn.Sequential(convolution(24, 192, 3, padding=1), nn.ReLU6(), nn.Conv2d(192, 24, 1))

    reference = _prepared(block(nn.Conv2d), dtype)
    candidate = _with_weights_of(reference, block(SplitConv))
    return Sides(reference, candidate, (6 * _randn(8, 24, 64, 64, dtype=dtype),))


def _encoder_layer(dtype: torch.dtype) -> Any:
    layer = nn.TransformerEncoderLayer(64, 4, 128, dropout=0.0, activation="gelu", batch_first=True)
    return _prepared(layer, dtype)


class GatedBlock(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.up = nn.Linear(64, 352)
        self.down = nn.Linear(176, 64)
        self.norm = nn.LayerNorm(64)

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        output: Tensor = self.norm(x + self.down(F.silu(gate) * value))
        return output


def _compile(dtype: torch.dtype) -> Sides:
    reference = _prepared(GatedBlock(), dtype)
    candidate = torch.compile(copy.deepcopy(reference))
    return Sides(reference, candidate, (_randn(2, 24, 64, dtype=dtype),))


class MiscompiledBlock(GatedBlock):
    """Stands for a wrong compiler rewrite: it is right whenever it runs uncompiled."""

    def forward(self, x: Tensor) -> Tensor:
        gate, value = self.up(x).chunk(2, dim=-1)
        gate = gate * torch.sigmoid(gate * (1.1 if torch.compiler.is_compiling() else 1.0))
        output: Tensor = self.norm(x + self.down(gate * value))
        return output


def _miscompile(dtype: torch.dtype) -> Sides:
    sides, candidate = _compile(dtype), _prepared(MiscompiledBlock(), dtype)
    assert isinstance(sides.reference, nn.Module)
    candidate.load_state_dict(sides.reference.state_dict())
    return Sides(sides.reference, torch.compile(candidate), sides.args)


def _export(dtype: torch.dtype) -> Sides:
    reference = _encoder_layer(dtype)
    args = (_randn(2, 24, 64, dtype=dtype),)
    program = torch.export.export(copy.deepcopy(reference), args).run_decompositions()
    return Sides(reference, program.module(), args)


class EncoderPath(nn.Module):
    """Runs an encoder layer with torch's fused inference path on or off."""

    def __init__(self, layer: nn.Module, *, fast: bool) -> None:
        super().__init__()
        self.layer = layer
        self.fast = fast

    def forward(self, x: Tensor) -> Tensor:
        previous = torch.backends.mha.get_fastpath_enabled()
        torch.backends.mha.set_fastpath_enabled(self.fast)
        try:
            # The fused path is taken only when no gradient is wanted.
            with torch.set_grad_enabled(torch.is_grad_enabled() and not self.fast):
                output: Tensor = self.layer(x)
        finally:
            torch.backends.mha.set_fastpath_enabled(previous)
        return output


def _encoder_fast_path(dtype: torch.dtype) -> Sides:
    layer = _encoder_layer(dtype)
    reference = EncoderPath(layer, fast=False).eval()
    candidate = EncoderPath(copy.deepcopy(layer), fast=True).eval()
    return Sides(reference, candidate, (_randn(2, 24, 64, dtype=dtype),), options=FORWARD_ONLY)


def _entries(
    name: str,
    summary: str,
    make: Callable[[torch.dtype], Sides],
    *dtypes: torch.dtype,
    fault: bool = False,
    module: str = "",
) -> list[Entry]:
    return [
        Entry(
            name=f"libraries/{name}-{str(dtype).removeprefix('torch.')}",
            summary=summary,
            make=partial(make, dtype),
            fault=fault,
            module=module,
        )
        for dtype in dtypes
    ]


ENTRIES: tuple[Entry, ...] = (
    *_entries("triton-softmax", "A fused softmax.", _triton_softmax, FLOAT32, FLOAT16),
    *_entries("triton-layer-norm", "With its own backward.", _triton_layer_norm, FLOAT32, FLOAT16),
    *_entries("triton-matmul", "Tiled, and always rounded to float16.", _triton_matmul, FLOAT16),
    *_entries("triton-attention", "Causal flash attention.", _triton_attention, FLOAT32, FLOAT16),
    *_entries(
        "liger-cross-entropy", "Stores its gradient in the logits.", _liger_cross_entropy, FLOAT32
    ),
    *_entries(
        "liger-cross-entropy-any-layout",
        "In Liger 0.8.7, the gradient is not computed if the logits' last axis is strided.",
        partial(_liger_cross_entropy, any_layout=True),
        FLOAT32,
        fault=True,
    ),
    *_entries(
        "liger-linear-cross-entropy",
        "The head and the loss, in chunks.",
        _liger_linear_cross_entropy,
        FLOAT32,
    ),
    *_entries(
        "liger-rms-norm",
        "Reuses the upstream gradient's memory.",
        _liger_rms_norm,
        FLOAT32,
        FLOAT16,
    ),
    *_entries("liger-softmax", "With its own backward.", _liger_softmax, FLOAT32, FLOAT16),
    *_entries("lora-merge", "Adapters merged into a Llama.", _lora_merge, FLOAT32, BFLOAT16),
    *_entries(
        "lora-merge-wrong-scale",
        "Adapters merged with a scale that is 5% too large.",
        partial(_lora_merge, scale_error=1.05),
        FLOAT32,
        BFLOAT16,
        fault=True,
        module="base_model.model.model.layers",
    ),
    *_entries("sdpa", "A Llama with SDPA, on a padded batch.", _sdpa, FLOAT32, BFLOAT16),
    *_entries(
        "grouped-experts",
        "Mixtral's experts as grouped products.",
        partial(_experts, implementation="grouped_mm"),
        FLOAT32,
        BFLOAT16,
    ),
    *_entries(
        "batched-experts",
        "Mixtral's experts as batched products.",
        partial(_experts, implementation="batched_mm"),
        BFLOAT16,
    ),
    *_entries("fuse-conv-bn", "Batch norm folded in.", _fuse_conv_bn, FLOAT32, BFLOAT16),
    *_entries("fx-fusion", "A ResNet's batch norms folded by torch.fx.", _fx_fusion, FLOAT32),
    *_entries("channels-last", "A ResNet in channels_last.", _channels_last, FLOAT32),
    *_entries(
        "channels-last-train",
        "A ResNet in channels_last, with batch statistics.",
        partial(_channels_last, mode="train"),
        FLOAT32,
    ),
    *_entries("split-convolution", "Split by channels, before ReLU6.", _split_convolution, FLOAT32),
    *_entries("compile", "A gated MLP and its norm under Inductor.", _compile, FLOAT32, BFLOAT16),
    *_entries(
        "miscompiled",
        "Its gate is too steep, only when compiled.",
        _miscompile,
        FLOAT32,
        BFLOAT16,
        fault=True,
    ),
    *_entries("export", "An encoder layer, exported and decomposed.", _export, FLOAT32),
    *_entries("encoder-fast-path", "torch's fused encoder layer.", _encoder_fast_path, FLOAT32),
)
