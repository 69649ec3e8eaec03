"""A stated budget, for a candidate that is inexact on purpose."""

import torch
from torch import Tensor

from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit, Sample, closest
from parity.judge.special import examine, has_special_values
from parity.judge.statistics import measure, ratio
from parity.report import wording
from parity.report.tensors import TensorRow
from parity.spec.tolerance import Budget

# Rows of logits held in float32 at once: 50 MB at a vocabulary of 50,000.
_ROWS = 256


def is_logits(sample: Sample) -> bool:
    named = "logits" in sample.name or (sample.axes or ("",))[-1] == "vocabulary"
    return named and not sample.is_gradient and sample.reference.ndim >= 1


def token_divergence(sample: Sample) -> tuple[Tensor, Tensor]:
    """For each real position: KL(reference || candidate) in nats, and if top tokens agree."""
    reference, candidate = (
        t.reshape(-1, t.shape[-1]) for t in (sample.reference, sample.candidate)
    )
    divergences, agreements = [], []
    for rows in zip(reference.split(_ROWS), candidate.split(_ROWS), strict=True):
        p, q = (logits.cpu().double().log_softmax(-1) for logits in rows)
        divergences.append((p.exp() * (p - q)).masked_fill(p.exp() == 0, 0).sum(-1).clamp(min=0))
        agreements.append(p.argmax(-1) == q.argmax(-1))
    divergence, agrees = torch.cat(divergences), torch.cat(agreements)
    if sample.real is None:
        return divergence, agrees
    real = sample.real[..., 0].flatten().cpu()
    return divergence[real], agrees[real]


def judge_budget(
    sample: Sample,
    budget: Budget,
    *,
    logits: bool = False,
    floor: float = 0.0,
    predictions: tuple[Tensor, Tensor] | None = None,
) -> TensorRow | None:
    """None if the budget says nothing of this tensor. `floor` is the least RMS of the signal.
    `predictions` stands for `token_divergence`, where the sample has only some of the tokens."""
    measured = measure(sample.reference, sample.candidate, keep=sample.real)
    if sample.reference.is_floating_point() and has_special_values(sample, measured):
        special = examine(sample, sample.reference)
        if settled := special.failure or special.doubt:
            return settled
        measured = measure(sample.reference, sample.candidate, keep=special.keep)
    found = []
    if (decibels := budget.min_snr_db) is not None and sample.reference.is_floating_point():
        noise = ratio(measured.between.rms, max(measured.size.rms, floor))
        limit, origin = Rule.snr_limit(decibels), wording.snr_limit(decibels)
        found.append(ErrorAndLimit("budget", noise, limit, origin))
    on_tokens = budget.max_kl is not None or budget.min_top1 is not None
    if (logits or predictions) and measured.count and on_tokens:
        divergence, agrees = predictions or token_divergence(sample)
        if budget.max_kl is not None:
            mean = float(divergence.mean())
            found.append(ErrorAndLimit("budget", mean, budget.max_kl, wording.MEAN_KL))
        if budget.min_top1 is not None:
            share, limit = float((~agrees).double().mean()), round(1 - budget.min_top1, 12)
            found.append(ErrorAndLimit("budget", share, limit, wording.TOP_TOKEN))
    return sample.row(closest(found), measured) if found else None
