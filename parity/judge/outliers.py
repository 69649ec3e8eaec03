"""Scales down a tensor's few huge rows and channels, so that they do not swamp its statistics.

Trained language models have positions and channels that are thousands of times the rest.
"""

import torch
from torch import Tensor

from parity.judge.statistics import Measured, measure
from parity.judge.thresholds import ORDINARY_ROW_MULTIPLE, OUTLIER_MULTIPLE


def outlier_scale(oracle: Tensor, keep: Tensor | None, size: Measured) -> Tensor | None:
    """A factor of at most 1 for each element; None if no element stands out."""
    if oracle.ndim < 2 or not size.size.largest > OUTLIER_MULTIPLE * size.size.rms:
        return None
    values = oracle if keep is None else oracle.where(keep, 0)
    values = (values / size.size.largest).float().reshape(-1, oracle.shape[-1])
    scale = _down_to_ordinary(torch.linalg.vector_norm(values, dim=1, keepdim=True))
    if len(values) > 1:
        columns = torch.linalg.vector_norm(values * scale, dim=0, keepdim=True)
        scale = scale * _down_to_ordinary(columns)
    return scale.expand(values.shape).reshape(oracle.shape)


def _down_to_ordinary(norms: Tensor) -> Tensor:
    # Rows of padding or of an unused expert are zero, and say nothing of the usual size.
    return (ORDINARY_ROW_MULTIPLE * norms[norms > 0].median() / norms).clamp(max=1)


def without_outliers(
    measured: Measured, oracle: Tensor, *others: Tensor, keep: Tensor | None
) -> Measured:
    """`measured`, which is of these same tensors, with their outliers scaled down."""
    if (scale := outlier_scale(oracle, keep, measured)) is None:
        return measured
    return measure(*(t.to(oracle) * scale for t in (oracle, *others)), keep=keep, locate=False)
