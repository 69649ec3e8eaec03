"""Rewrites of a six-layer Llama."""

import torch
from torch import nn

from benchmarks.field.kernels import Kernel
from benchmarks.field.trained import KernelNorm, norm


def llama(function=None, **keys):
    config = {
        "model_type": "llama",
        "num_hidden_layers": 6,
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_attention_heads": 4,
        "vocab_size": 512,
    }
    spec = {"model": "hf", "config": config, "inputs": {"batch": 2, "seq_len": 12}}
    return spec | ({"candidate": f"{__file__}:{function}"} if function else {}) | keys


def kernels(model, **fault):
    for number, layer in enumerate(model.model.layers):
        settings = fault if number == 3 else {}
        kernel = Kernel(lambda *args, settings=settings: norm(*args, eps=1e-6, **settings))
        layer.post_attention_layernorm = KernelNorm(layer.post_attention_layernorm, kernel)
    return model


def one_wrong_kernel(model):
    return kernels(model, count=33)


def wrong_when_long(model):
    """In one layer, the last row of a partial block of 16 is lost."""

    def drop(module, args, output):
        length = output.shape[1]
        return output * (torch.arange(length) < length - (length > 16 and length % 16 > 0))[:, None]

    model.model.layers[4].mlp.register_forward_hook(drop)
    return model


def one_wrong_gradient_row(model):
    def spoil(gradient):
        return torch.cat([gradient[:-1], gradient[-1:] * 1.05])

    model.model.layers[2].mlp.up_proj.weight.register_hook(spoil)
    return model


def scales_a_weight_in_place(model):
    model.model.layers[1].mlp.down_proj.weight.data.mul_(1.02)
    return model


def folds_the_norms(model):
    for layer in model.model.layers:
        gain = layer.post_attention_layernorm.weight.data
        layer.mlp.gate_proj.weight.data.mul_(gain)  # And not up_proj, which needs it too.
        layer.post_attention_layernorm.weight = nn.Parameter(torch.ones_like(gain), False)
        layer.mlp.gate_proj.weight.requires_grad_(False)
    return model


class LateLoss(nn.Linear):
    def forward(self, x):
        return super().forward(x) * (1.01 if x.shape[1] == 129 else 1)


def head_wrong_when_long(model):
    model.lm_head.__class__ = LateLoss
    return model
