"""Attention functions and candidates, sound and faulty, that the specs in these tests name."""

import torch


def attention(module, query, key, value, attention_mask, *, scaling, **kwargs):
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = query @ key.mT * scaling + attention_mask
    return (scores.softmax(-1) @ value).transpose(1, 2).contiguous(), None


def tiled_groups(module, query, key, value, attention_mask, **kwargs):
    """Right unless heads are grouped."""
    groups = query.shape[1] // key.shape[1]
    key, value = key.repeat(1, groups, 1, 1), value.repeat(1, groups, 1, 1)
    return attention(module, query, key, value, attention_mask, **kwargs)


def no_window(module, query, key, value, attention_mask, **kwargs):
    """Right unless a window is shorter than the input."""
    seen = (attention_mask == 0).any(-2, keepdim=True)
    earlier = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    mask = torch.zeros_like(attention_mask).masked_fill(~(seen & earlier), -1e30)
    return attention(module, query, key, value, mask, **kwargs)


def top_left(module, query, key, value, attention_mask, **kwargs):
    """Right unless several queries follow a cache."""
    if query.shape[2] > 1:
        later = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).triu(1)
        attention_mask = attention_mask.masked_fill(later, -1e30)
    return attention(module, query, key, value, attention_mask, **kwargs)


def forgets_its_cache(module):
    forward = module.forward

    def without_cache(*args, cache=None, past_key_values=None, attention_mask=None, **kwargs):
        return forward(*args, **kwargs)

    module.forward = without_cache
    return module


def logits_alone(module):
    return lambda *args, **kwargs: module(*args, **kwargs).logits
