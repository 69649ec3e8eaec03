"""Checks weights that the candidate derived in 16 bits: a merged adapter, a folded norm.

Their rounding repeats, and can be larger than a wrong factor's effect. But it is unrelated from one
element to the next, so a fit along the effect of each source matrix shows the factor all the same.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from torch import Tensor

from parity.comparison.dither import parameters
from parity.comparison.errors import ErrorForm, float_keys, run_oracle
from parity.comparison.rows import Comparison
from parity.core.errors import SideError
from parity.judge.regression import fit
from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit
from parity.report import wording
from parity.report.tensors import TensorRow
from parity.sides.torch.calls import layer_pattern

# Small enough for the effect to be linear, and far above float32 rounding.
_STEP = 2.0**-7
# Each costs a run of the oracle. A model with more is left to the checks of its modules.
_MOST_GROUPS = 8


def weight_factor_rows(comparison: Comparison) -> Iterator[TensorRow]:
    """A row for each of the reference's unpaired matrices that the candidate scales wrongly."""
    runs, weight_map = comparison.reference, comparison.candidate.runner.weight_map
    if runs.runner.dtype.itemsize > 2 or not weight_map.derived or runs.oracle_dtype is None:
        return
    groups: dict[str, dict[str, Tensor]] = defaultdict(dict)
    for name, tensor in parameters(runs.runner, matrices=True).items():
        if tensor.ndim > 1 and name not in weight_map.by_source:
            groups[layer_pattern(name)][name] = comparison.trial.weights.get(name, tensor).detach()
    oracle, candidate = runs.oracle(False), comparison.candidate.result(False)
    key = next((key for key in float_keys(oracle, candidate) if key.kind == "output"), None)
    if key is None or len(groups) > _MOST_GROUPS:
        return
    form, exact = ErrorForm(comparison, key, False), oracle.outputs[key.name]
    observed = form.error(candidate.outputs[key.name], exact)
    for pattern, weights in reversed(groups.items()):
        scaled = {
            name: tensor.to(runs.oracle_dtype) * (1 + _STEP) for name, tensor in weights.items()
        }
        with suppress(SideError):
            request = replace(runs.request(False), weights={**comparison.trial.weights, **scaled})
            effect = form.error(run_oracle(comparison, request).outputs[key.name], exact) / _STEP
            found = fit([(observed, effect, effect)])
            share = float(effect.norm()) / (form.size * form.count**0.5 or 1)
            limit = Rule.weight_factor_limit(share, found.standard_error, runs.runner.dtype)
            if abs(found.slope) > limit:
                failure = wording.SCALED_WEIGHT.format(pattern, 1 + found.slope)
                question = ErrorAndLimit(
                    "slope", abs(found.slope), limit, wording.WEIGHT_FACTOR, failure
                )
                yield comparison.sample(key, False).row(question)
