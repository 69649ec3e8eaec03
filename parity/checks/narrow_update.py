"""One step of the candidate's optimiser on 16-bit weights.

The training check steps float32 master weights, as mixed-precision training does. Many people
train with none, and an optimiser's 16-bit kernel is other code.
"""

import torch
from torch import Tensor

from parity.checks.optimizers import update_from
from parity.judge.auto import judge
from parity.judge.dtypes import dtype_name, float64_device
from parity.judge.evidence import Evidence
from parity.judge.sample import Sample
from parity.judge.statistics import size_of
from parity.report.tensors import TensorRow
from parity.sides.runner import Runner
from parity.spec.optimizer import OptimizerSettings

# A real step is often less than one rounding of the weight, and then rightly moves nothing. So the
# learning rate is raised until the step is this share of the weight: 64 roundings in bfloat16.
_STEP_SHARE = 0.25


def narrow_update_row(
    side: Runner,
    name: str,
    weight: Tensor,
    gradient: Tensor,
    settings: list[OptimizerSettings],
    dtype: torch.dtype,
) -> TensorRow | None:
    """`settings` are the two sides'. The yardstick is the reference's, as a plain loop."""
    reference = settings[0].model_copy(update={"implementation": "loop"})
    if dtype.itemsize > 2 or reference == settings[1] or not (size := size_of(gradient)):
        return None
    # Kept away from zero, since the square of a small gradient is zero in float16.
    gradient = (gradient / size + torch.where(gradient < 0, -0.25, 0.25)).to(dtype)
    weight, wide = weight.to(dtype), float64_device(weight.device)

    def oracle(factor: float) -> Tensor:
        return update_from(reference, weight.to(wide), gradient.to(wide), {}, torch.float64, factor)

    if not (step := size_of(oracle(1))):
        return None
    factor = _STEP_SHARE * (size_of(weight) or 1.0) / step
    with side.running("training"):
        found = side.call(lambda _: update_from(settings[1], weight, gradient, {}, dtype, factor))
    sample = Sample(
        name=f"{name} in {dtype_name(dtype)}",
        kind="update",
        reference=update_from(reference, weight, gradient, {}, dtype, factor),
        candidate=found.to(weight.device),
    )
    return judge(sample, Evidence(oracle=oracle(factor).to(weight.device), dtype=dtype))
