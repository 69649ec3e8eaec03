"""Candidates for specs."""

import torch


def _wrong_if(module, condition):
    def attention(query, key, value, *args, **kwargs):
        result = module(query, key, value, *args, **kwargs)
        return result * 1.01 if condition(query, kwargs) else result

    return attention


def past_128(module):
    return _wrong_if(module, lambda query, _: query.shape[-2] > 128)


def past_22_in_batches(module):
    return _wrong_if(module, lambda query, _: query.shape[-2] > 22 and len(query) > 2)


def ragged(module):
    return _wrong_if(module, lambda query, _: query.shape[-2] > 16 and query.shape[-2] % 16)


def third_layer(module):
    if len(module.transformer.h) > 2:
        module.transformer.h[2].mlp.act = torch.nn.GELU()
    return module


def refuses_short(module):
    def check(query, kwargs):
        assert query.shape[-2] >= 8
        return True

    return _wrong_if(module, check)


def cache_off_by_one(module):
    def shift(embedding, args):
        return (args[0] + 1,) if args[0].numel() == 1 else args

    module.transformer.wpe.register_forward_pre_hook(shift)
    return module
