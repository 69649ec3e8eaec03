"""Records a reference: its weights, and for each trial the inputs, results, oracle and noise."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import astuple, replace
from pathlib import Path
from typing import Any

import torch

from parity.checks.probing import trials_of
from parity.comparison.from_spec import pair_of_case
from parity.comparison.pair import Pair
from parity.comparison.runs import ReferenceRuns
from parity.comparison.trial import NotApplicable
from parity.core.errors import Raised, Refusal, SideError, SpecError, describe
from parity.core.registry import PROBES
from parity.judge.dtypes import dtype_name
from parity.judge.statistics import identical
from parity.sides.environment import describe_environment
from parity.sides.inputs import upstream_gradient
from parity.sides.isolation import isolated
from parity.sides.packing import write_bundle
from parity.sides.recorded.runner import INHERITED
from parity.spec.cases import expand
from parity.spec.schema import Spec

# Each trial stores three copies of every gradient, so that probes would make the bundle of a
# larger model gigabytes. Such a model is recorded on its original inputs only, unless its spec
# names probes.
_PROBED_ELEMENTS = 2**20
_EXAMPLE_KEYS = [
    "args",
    "kwargs",
    "names",
    "data",
    "stored_as",
    "results",
    "queries_and_keys",
    "real",
    "axes",
    "upstream_layout",
]


def record(spec: Spec, path: Path) -> int:
    """Write the bundle of `spec`'s reference, and return how many trials it holds."""
    if spec.reference.bundle or spec.matrix:
        field = "matrix" if spec.matrix else "reference.bundle"
        raise SpecError.at(field, "A bundle records one live reference on one case. Remove this.")
    # The candidate plays no part, but probes need one to be made.
    (case,) = expand([spec.model_copy(update={"candidate": spec.reference, "tolerance": "auto"})])
    try:
        with isolated():
            pair = pair_of_case(case)
            pair = replace(pair, plan=replace(pair.plan, whole_gradients=True))
            trials = [_recorded(pair, pair.original.reference), *_probed(pair)]
    except Raised as error:
        raise Refusal(f"The reference could not run ({error.stage}): {error}") from error
    side = pair.reference
    content = {
        "model": spec.model_name,
        "spec": spec.model_dump(mode="json", include=set(INHERITED)),
        "name": side.name,
        "device": str(side.device),
        "settings": side.settings,
        "environment": (side.environment or describe_environment()).model_dump(mode="json"),
        "weights": {name: tensor.detach() for name, tensor in side.plain.named_parameters()},
        "trials": trials,
    }
    write_bundle(path, content)
    return len(trials)


def _probed(pair: Pair) -> Iterator[dict[str, Any]]:
    large = pair.reference.weight_count > _PROBED_ELEMENTS
    for name in () if large and not pair.plan.probes_named else pair.plan.probes:
        with suppress(NotApplicable, SideError):
            for trial in trials_of(pair, PROBES[name]):
                # These need runs of the reference that cannot be foreseen.
                if not (trial.tied or trial.example.second_order):
                    yield _recorded(pair, pair.compare(trial).reference)


def _recorded(pair: Pair, runs: ReferenceRuns) -> dict[str, Any]:
    trial, example = runs.trial, runs.trial.example
    outputs = runs.result(False).outputs
    if runs.result(False).drew_random:
        again = runs.runner.run(replace(runs.request(False), seed=pair.seed + 1)).outputs
        if not all(identical(tensor, again[name]) for name, tensor in outputs.items()):
            raise Refusal("The reference draws random numbers, as dropout does. Use mode: eval.")
    modes = sorted({False, runs.grad})
    results = {
        (dtype and dtype_name(dtype), grad): replace(
            found, events=[], operators=[], instructions=[], drew_random=False
        ).to_data()
        for grad in modes
        for dtype in (None, torch.float32, torch.float64)
        if (found := runs.attempt(grad, dtype)) is not None
    }
    noise = {(None, grad): runs.whole_noise(grad) for grad in modes}
    return {
        "trial": trial.to_record(),
        "example": {key: getattr(example, key) for key in _EXAMPLE_KEYS},
        # Stored, because another machine's random numbers can differ in the last bit.
        "upstream": {
            name: upstream_gradient(name, tensor, example, pair.seed, pair.dtype)
            for name, tensor in outputs.items()
            if tensor.is_floating_point() and runs.backward
        },
        "grad": runs.grad,
        "backward": runs.backward,
        "results": results,
        "oracle_refusal": runs.oracle_refusal and describe(runs.oracle_refusal),
        "looks": {
            run: (
                {tuple(key): astuple(gap) for key, gap in found.errors.items()},
                {tuple(key): where for key, where in found.unstable.items()},
            )
            for run, found in noise.items()
        },
    }
