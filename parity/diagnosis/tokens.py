"""How a difference in logits shows in a model's predictions."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.rows import Comparison
from parity.diagnosis.location import binned
from parity.judge.budget import is_logits, token_divergence
from parity.judge.sample import Sample
from parity.report.diagnosis import Prediction, TokenAgreement
from parity.sides.result import Key

_CHART_POSITIONS, _TEXT_POSITIONS, _TOP = 256, 64, 5


def token_agreement(pair: Pair, comparison: Comparison, grad: bool) -> TokenAgreement | None:
    """Of the first output that holds logits, in the job's dtype."""
    candidate = comparison.candidate.result(grad).outputs
    for name, reference in comparison.reference.result(grad).outputs.items():
        if name in candidate and candidate[name].shape == reference.shape and reference.numel():
            sample = comparison.sample(Key("output", name), grad)
            if reference.is_floating_point() and is_logits(sample):
                example = comparison.trial.example
                inputs = (example.tensors()[name] for name in example.data)
                ids = (
                    t
                    for t in inputs
                    if t.shape == reference.shape[:-1] and not t.is_floating_point()
                )
                spell = pair.model.speller(reference.shape[-1]) if pair.model else str
                return _agreement(sample, next(ids, None), spell)
    return None


def _agreement(
    sample: Sample, ids: Tensor | None, spell: Callable[[int], str]
) -> TokenAgreement | None:
    divergence, agrees = token_divergence(replace(sample, real=None))
    lead = sample.reference.shape[:-1]
    real = torch.ones_like(agrees) if sample.real is None else sample.real[..., 0].flatten().cpu()
    if not real.any():
        return None
    by_token = divergence.where(real, 0).view(lead or (1,))
    axes = sample.axes or ()
    axis = axes.index("position") if "position" in axes[: len(lead)] else -1
    by_position = by_token.movedim(axis, 0).reshape(by_token.shape[axis], -1).amax(1)
    return TokenAgreement(
        positions=int(real.sum()),
        top_token_differs=int((real & ~agrees).sum()),
        mean_kl=float(divergence[real].mean()),
        max_kl=float(divergence[real].max()),
        kl=binned(by_position, _CHART_POSITIONS),
        text=_text(sample, ids, by_token, real.view(lead), spell)
        if ids is not None and ids.ndim == 2
        else [],
    )


def _text(
    sample: Sample, ids: Tensor, divergence: Tensor, real: Tensor, spell: Callable[[int], str]
) -> list[Prediction]:
    """Of the row that has the worst token."""
    row, worst = divmod(int(divergence.argmax()), ids.shape[1])
    start = max(0, min(worst - _TEXT_POSITIONS // 2, ids.shape[1] - _TEXT_POSITIONS))

    def top(logits: Tensor) -> list[tuple[str, float]]:
        # Stable, so that of tied tokens the first leads, as it does for `argmax`.
        tokens = logits.argsort(descending=True, stable=True)[:_TOP]
        chances = logits.float().softmax(-1)[tokens]
        return [(spell(int(t)), float(f"{p:.4g}")) for t, p in zip(tokens, chances, strict=True)]

    return [
        Prediction(
            token=spell(int(ids[row, at])),
            kl=float(divergence[row, at]),
            reference=top(sample.reference[row, at]),
            candidate=top(sample.candidate[row, at]),
        )
        for at in range(start, min(start + _TEXT_POSITIONS, ids.shape[1]))
        if real[row, at]
    ]
