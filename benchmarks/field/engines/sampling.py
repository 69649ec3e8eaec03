"""A filter of logits, and two samplers that use random numbers otherwise than their references."""

import torch
from torch import Tensor

from .build import bf16, fp16, need_16_bits, pair, within


@torch.no_grad()
def filter_logits(fault: bool, logits: Tensor, k: Tensor, p: Tensor) -> None:
    need_16_bits(logits)
    assert k.shape == p.shape == (len(logits),) and within(k, 1, logits.shape[1] + 1)
    assert ((p > 0) & (p <= 1)).all()
    ranked, order = logits.float().sort(dim=-1, descending=True, stable=True)
    dropped = ranked < ranked.gather(1, k.long()[:, None] - 1)
    probs = (ranked if fault else ranked.masked_fill(dropped, -torch.inf)).softmax(-1)
    dropped |= probs.flip(-1).cumsum(-1).flip(-1) <= 1 - p.float()[:, None]
    dropped[:, 0] = False
    logits.masked_fill_(torch.zeros_like(dropped).scatter(1, order, dropped), -torch.inf)


def plain_filter(logits: Tensor, k: Tensor, p: Tensor) -> Tensor:
    rising, order = logits.sort(-1)
    least = rising.gather(1, logits.shape[1] - k.long()[:, None])
    rising = rising.masked_fill(rising < least, -torch.inf)
    tail = rising.float().softmax(-1).cumsum(-1) <= 1 - p[:, None]
    tail[:, -1] = False
    return logits.scatter(1, order, rising.masked_fill(tail, -torch.inf))


@torch.no_grad()
def top_p_sample(fault: bool, logits: Tensor, top_p: float) -> Tensor:
    """Draws until a token is in the nucleus, each time only among those likelier than the last."""
    need_16_bits(logits)
    assert 0 < top_p <= 1
    probs = logits.float().softmax(-1)
    tokens, rows, left = torch.zeros(len(probs), dtype=torch.int32), torch.arange(len(probs)), probs
    for _ in range(3 if fault else probs.shape[1]):
        sums = left.cumsum(-1)
        needle = (1 - torch.rand(len(rows), 1, dtype=torch.float32)) * sums[:, -1:]
        drawn = (sums < needle).sum(-1, keepdim=True)
        tokens[rows] = drawn[:, 0].int()
        left = left * (left > left.gather(1, drawn))
        again = left.sum(-1) >= top_p
        rows, left = rows[again], left[again]
        if not len(rows):
            break
    return tokens


def plain_top_p_sample(logits: Tensor, top_p: float) -> Tensor:
    probs = logits.float().softmax(-1)
    ranked = probs.sort(-1, descending=True).values
    last = (ranked.cumsum(-1) < top_p).sum(-1, keepdim=True).clamp(max=probs.shape[1] - 1)
    return torch.multinomial(probs * (probs >= ranked.gather(1, last)), 1)[:, 0].int()


@torch.no_grad()
def min_p_sample(fault: bool, logits: Tensor, temperature: Tensor, min_p: float) -> Tensor:
    """The token whose exponential clock rings first."""
    need_16_bits(logits)
    assert temperature.shape == (len(logits),) and (temperature > 0).all() and 0 <= min_p <= 1
    scaled = logits.float() / temperature.float()[:, None]
    rates = (scaled - scaled.amax(-1, keepdim=True)).exp()
    clocks = torch.rand_like(rates) if fault else torch.empty_like(rates).exponential_()
    return (rates * (rates >= min_p) / clocks.clamp(min=1e-30)).argmax(-1)


def plain_min_p_sample(logits: Tensor, temperature: Tensor, min_p: float) -> Tensor:
    probs = (logits.float() / temperature[:, None]).softmax(-1)
    return torch.multinomial(probs * (probs >= min_p * probs.amax(-1, keepdim=True)), 1)[:, 0]


ENTRIES = [
    *pair(
        "top-k-top-p-filter",
        "Top-k and then top-p, in place on the logits, after vLLM's test_topk_topp_sampler.",
        ("whole-softmax", "top-p uses the whole vocabulary's softmax, not that of the top k."),
        plain_filter,
        filter_logits,
        lambda: (
            2 * bf16(4, 111),
            torch.tensor([5, 20, 50, 111]),
            torch.tensor([0.9, 0.5, 0.8, 0.95]),
        ),
        contract={"outputs": ["logits"]},
    ),
    *pair(
        "top-p-sampler",
        "Nucleus sampling by rejection, after FlashInfer's test_top_p_sampling.",
        ("gives-up", "after three rounds it returns the rejected token, from outside the nucleus."),
        plain_top_p_sample,
        top_p_sample,
        lambda: (2 * fp16(4, 111), 0.5),
    ),
    *pair(
        "min-p-sampler",
        "Min-p sampling with a temperature per row, after FlashInfer's test_min_p_sampling.",
        (
            "uniform-noise",
            "the noise is uniform, not exponential: right tokens, wrong frequencies.",
        ),
        plain_min_p_sample,
        min_p_sample,
        lambda: (2 * fp16(4, 111), torch.tensor([0.7, 1.0, 1.0, 1.3]), 0.05),
    ),
]
