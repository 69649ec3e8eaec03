"""The library's three functions."""

import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from parity.core.errors import SpecError, describe, shown
from parity.core.settings import validate
from parity.report.assembly import assemble
from parity.report.schema import Report, Verdict
from parity.spec.loading import Source, load_specs
from parity.spec.schema import Spec


def run(spec: Source) -> Report:
    """Run a spec: a dict, a `Spec`, a list of either, or the path of a JSON or YAML file.

    Raises `SpecError` if the spec is wrong. A mismatch or a crash is a verdict in the report.
    """
    specs = load_specs(spec)
    from parity.engine import run_specs  # After the spec is read, so that a typo needs no torch.

    return run_specs(specs)


def compare(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    dtype: object = None,
    device: object = None,
    checks: Sequence[str | Mapping[str, Any]] | str | None = None,
    tolerance: str | Mapping[str, Any] = "auto",
    probes: str | Sequence[str] = "auto",
    seed: int = 0,
    mode: str = "eval",
    weights: Mapping[str, Any] | None = None,
    diagnose: bool = True,
) -> Report:
    """Compare two modules or callables on `args` and `kwargs`.

    The options are the spec's; `dtype` and `device` default to those of what is given. `weights`
    says which of the reference's parameters make up each renamed, transposed or fused one of the
    candidate's, and loads them. Without it, parameters are paired by name and then by value.

    Works on copies: the modules, the tensors, the random state and torch's settings are left as
    they were.
    """
    from parity.checks.case import check_pair
    from parity.comparison.from_modules import pair_of, title
    from parity.diagnosis import diagnose as diagnose_failure
    from parity.runners.devices import dtype_name
    from parity.runners.environment import describe_environment
    from parity.runners.isolation import isolated

    start = time.perf_counter()
    for role, side in (("reference", reference), ("candidate", candidate)):
        if not callable(side):
            raise SpecError.at(role, f"Got {shown(side)}, but a module or a callable is needed.")
    stated = {"dtype": dtype, "device": device, "checks": checks}
    options = {
        "model": "compare",
        "candidate": {"weights": weights or {}},
        "tolerance": tolerance,
        "probes": probes,
        "seed": seed,
        "mode": mode,
        "diagnose": diagnose,
    }
    spec = validate(Spec, options | {key: v for key, v in stated.items() if v is not None})
    with isolated():
        arguments = args if isinstance(args, tuple | list) else (args,)
        try:
            pair = pair_of(reference, candidate, arguments, kwargs or {}, spec)
        except SpecError:
            raise
        except Exception as error:
            reason = f"The two sides cannot be copied and paired ({describe(error)})."
            raise SpecError.at("", f"{reason} Each needs real, initialised weights.") from error
        identity = {"name": title(pair.reference.plain), "model": "compare"}
        case = check_pair(pair, identity, diagnose_failure if diagnose else None)
    seconds = round(time.perf_counter() - start, 3)
    described = spec.model_dump(mode="json") | {
        "reference": {"name": case.reference.name},
        "candidate": {"name": case.candidate.name},
        "dtype": dtype_name(pair.dtype),
        "device": case.reference.device,
        "checks": case.checks,
    }
    case = case.model_copy(update={"seconds": seconds})
    return assemble(described, [case], describe_environment(), seconds)


def assert_parity(
    reference: Callable[..., Any],
    candidate: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """`compare`, raising `AssertionError` with the terminal report unless the verdict is `pass`."""
    __tracebackhide__ = True
    report = compare(reference, candidate, args, kwargs, **options)
    if report.verdict != Verdict.PASS:
        raise AssertionError(str(report))
    return report
