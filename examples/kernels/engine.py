"""Two kernels of an inference engine, played in torch. They take float16 and have no backward."""

import torch


def plain_attention(query, keys, values, tables, lengths):
    rows = []
    for row, length in enumerate(lengths.tolist()):
        k, v = (cache[tables[row]].flatten(0, 1)[:length].float() for cache in (keys, values))
        rows.append((k @ query[row].float() * k.shape[-1] ** -0.5).softmax(-1) @ v)
    return torch.stack(rows).to(query.dtype)


@torch.no_grad()
def paged_attention(out, query, keys, values, tables, lengths):
    """One page at a time, with a running maximum."""
    assert query.dtype == torch.float16
    page, width = keys.shape[1:]
    for row, length in enumerate(lengths.tolist()):
        top, total, mixed = torch.tensor(-torch.inf), 0.0, 0.0
        for start in range(0, length, page):
            k, v = (c[tables[row, start // page], : length - start].float() for c in (keys, values))
            scores = k @ query[row].float() * width**-0.5
            before, top = top, top.maximum(scores.max())
            weights, kept = (scores - top).exp(), (before - top).exp()
            total, mixed = total * kept + weights.sum(), mixed * kept + weights @ v
        out[row] = mixed / total


@torch.no_grad()
def int8_linear(x, weight):
    assert x.dtype == torch.float16
    scale = weight.float().abs().amax(1).clamp(min=1e-12) / 127
    codes = (weight / scale[:, None]).round().to(torch.int8)
    return (x.float() @ codes.float().T * scale).half()
