"""An explicit `rtol` and `atol`: the rule of `torch.testing.assert_close`."""

import math

import torch

from parity.execution.devices import dtype_name
from parity.judge.sample import Answer, Sample
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.spec.tolerance import Closeness


def judge_fixed(sample: Sample, closeness: Closeness) -> TensorRow:
    reference, candidate = sample.reference, sample.candidate
    origin = f"atol {closeness.atol:g} + rtol {closeness.rtol:g} x |reference|"
    if reference.dtype != candidate.dtype:
        message = (
            f"is {dtype_name(candidate.dtype)} in the candidate and {dtype_name(reference.dtype)} "
            "in the reference"
        )
        return sample.row(Answer("structure", math.inf, 0, "dtypes must match"), message=message)
    if not reference.numel():
        return sample.row(Answer("tolerance", 0, closeness.atol, origin))
    # torch's own test decides, in the tensors' dtype, so that we never disagree with it.
    close = torch.isclose(candidate, reference, rtol=closeness.rtol, atol=closeness.atol)
    wide = torch.float64 if reference.dtype == torch.float64 else torch.float32
    error = (candidate.to(wide) - reference.to(wide)).abs_().masked_fill_(candidate == reference, 0)
    allowed = reference.to(wide).abs().mul_(closeness.rtol).add_(closeness.atol)
    excess = (error / allowed).nan_to_num_(math.inf, math.inf).masked_fill_(error == 0, 0)
    if sample.real is not None:
        close |= ~sample.real
        excess.masked_fill_(~sample.real, 0)
    passed = bool(close.all())
    at = int((excess if passed else excess.masked_fill_(close, -1)).argmax())
    answer = Answer("tolerance", float(error.flatten()[at]), float(allowed.flatten()[at]), origin)
    row = sample.row(answer, verdict=Verdict.PASS if passed else Verdict.FAIL)
    return row.model_copy(update={"worst": sample.element(at)})
