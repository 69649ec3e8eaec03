"""A stated budget, for a candidate that is inexact on purpose."""

import torch
from torch import Tensor

from parity.judge.sample import Answer, Sample
from parity.judge.special import examine, has_special_values
from parity.judge.statistics import measure, ratio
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
    for ours, theirs in zip(reference.split(_ROWS), candidate.split(_ROWS), strict=True):
        p, q = ours.cpu().double().log_softmax(-1), theirs.cpu().double().log_softmax(-1)
        divergences.append((p.exp() * (p - q)).masked_fill(p.exp() == 0, 0).sum(-1).clamp(min=0))
        agreements.append(p.argmax(-1) == q.argmax(-1))
    divergence, agrees = torch.cat(divergences), torch.cat(agreements)
    if sample.real is None:
        return divergence, agrees
    real = sample.real[..., 0].flatten().cpu()
    return divergence[real], agrees[real]


def judge_budget(sample: Sample, budget: Budget, *, logits: bool, floor: float) -> TensorRow | None:
    """None if the budget says nothing of this tensor. `floor` is the least RMS of the signal."""
    measured = measure(sample.reference, sample.candidate, keep=sample.real)
    if sample.reference.is_floating_point() and has_special_values(sample, measured):
        special = examine(sample, sample.reference)
        if settled := special.failure or special.doubt:
            return settled
        measured = measure(sample.reference, sample.candidate, keep=special.keep)
    answers = []
    if budget.min_snr_db is not None and sample.reference.is_floating_point():
        noise = ratio(measured.between.rms, max(measured.size.rms, floor))
        allowed = 10 ** (-max(min(budget.min_snr_db, 1000), -1000) / 20)
        origin = f"noise over signal at {budget.min_snr_db:g} dB"
        answers.append(Answer("budget", noise, allowed, origin))
    if logits and measured.count and (budget.max_kl is not None or budget.min_top1 is not None):
        divergence, agrees = token_divergence(sample)
        if budget.max_kl is not None:
            origin = "mean KL divergence per token"
            answers.append(Answer("budget", float(divergence.mean()), budget.max_kl, origin))
        if budget.min_top1 is not None:
            share = float((~agrees).double().mean())
            origin = "share of positions with another top token"
            answers.append(Answer("budget", share, round(1 - budget.min_top1, 12), origin))
    return sample.row(max(answers, key=lambda a: a.ratio), measured) if answers else None
