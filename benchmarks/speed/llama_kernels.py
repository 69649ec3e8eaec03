"""Candidates for a Llama: fused attention, and norms that are opaque bfloat16 kernels."""

from functools import partial

from benchmarks.field.kernels import Kernel
from benchmarks.field.trained import KernelNorm, norm


def sound(model):
    model.set_attn_implementation("sdpa")
    kernel = Kernel(partial(norm, eps=model.config.rms_norm_eps))
    for layer in model.model.layers:
        layer.post_attention_layernorm = KernelNorm(layer.post_attention_layernorm, kernel)
    return model


def faulty(model):
    """One norm, just past the middle, leaves out the last thirty-second of each row."""
    config, layers = sound(model).config, model.model.layers
    wrong = partial(norm, eps=config.rms_norm_eps, skipped=config.hidden_size // 32)
    layers[len(layers) // 2 + 1].post_attention_layernorm.kernel = Kernel(wrong)
    return model
