"""The library's functions."""

import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import partial
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from parity.core.errors import SpecError, describe, shown
from parity.core.settings import validate
from parity.report.assembly import assemble
from parity.report.progress import Event, Listener, PlainLines, Progress, Provisional, Stage
from parity.report.schema import CaseReport, Report, Verdict
from parity.spec.contract import Contract
from parity.spec.loading import Source, load_specs
from parity.spec.schema import Spec

if TYPE_CHECKING:
    from parity.comparison.recipes import Recipe

_Say = bool | Callable[[str], None]


@contextmanager
def _listening(progress: _Say) -> Iterator[Listener]:
    """If the caller interrupts, the traceback says what had been found."""
    lines = PlainLines(progress if callable(progress) else partial(print, file=sys.stderr))
    found: dict[int, CaseReport] = {}

    def listener(event: Event) -> None:
        if isinstance(event, CaseReport):
            found[event.index] = event
        elif isinstance(event, Stage) and progress:
            lines.show(event)

    try:
        yield listener
    except KeyboardInterrupt as interrupt:
        for case in found.values():
            interrupt.add_note(f"{'Until then, ' * isinstance(case, Provisional)}{case.summary}")
        raise


def run(spec: Source, *, progress: _Say = False) -> Report:
    """Run a spec: a dict, a `Spec`, a list of either, or the path of a JSON or YAML file.

    `progress` is as for `compare`. Raises `SpecError` if the spec is wrong. A mismatch or a
    crash is a verdict in the report.
    """
    specs = load_specs(spec)
    from parity.engine import run_specs  # After the spec is read, so that a typo needs no torch.

    with _listening(progress) as listener:
        return run_specs(specs, listener=listener, provisional=True)


def compare(
    reference: Callable[..., Any],
    candidate: "Callable[..., Any] | Recipe | None" = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    optimize: Callable[[Any], Any] | None = None,
    dtype: object = None,
    device: object = None,
    checks: Sequence[str | Mapping[str, Any]] | str | None = None,
    tolerance: str | Mapping[str, Any] = "auto",
    probes: str | Sequence[str] = "auto",
    seed: int = 0,
    mode: str | None = None,
    weights: Mapping[str, Any] | None = None,
    diagnose: bool = True,
    scope: str = "auto",
    contract: Mapping[str, Any] | None = None,
    effort: str = "normal",
    ranks: int | None = None,
    accepted: str | os.PathLike[str] | None = None,
    vary: Mapping[str, Sequence[Any]] | None = None,
    progress: _Say = False,
) -> Report:
    """Check that `candidate` computes what `reference` does, in outputs and in gradients.

    Your modules, tensors, random state and torch settings stay as they were.

    Args:
        reference: The implementation that you trust: a module, or any callable.
        candidate: The one to check. It takes the same arguments and holds the same weights.
            Or what `from_dump` returns.
        args: Positional arguments for both: a tuple, or one value. Or a function that returns
            them, whose parameters all have defaults: the search then calls it with other values,
            and changes no shape or index itself.
        kwargs: Keyword arguments for both.
        optimize: In the place of `candidate`, a function that is given a copy of the reference,
            and changes it or returns another. What it patches holds only while the candidate runs.
        dtype: What to compare in, such as `"bfloat16"` or `torch.half`. Default: the dtype of the
            weights, or else of the inputs; the narrower one if the two sides differ.
        device: Where to run, such as `"cuda"`. Default: where each side's weights are.
        checks: Any of `forward`, `backward`, `training`, `decode`, `memory` and `speed`, each as a
            name or as `{name: settings}`. Default: forward, and backward where both have one.
        tolerance: `"auto"`, which needs no tuning; `{"rtol": ..., "atol": ...}`, the rule of
            `torch.testing.assert_close`; or a budget for a lossy candidate: `{"min_snr_db": 20}`.
        probes: The changed weights and inputs to try as well: `"auto"`, `"none"` or names.
        seed: For upstream gradients, dropout and the probes.
        mode: `"eval"`, or `"train"` for dropout and running statistics. Default: eval; and train
            as well, if both modules are in it and the candidate has training code of its own.
        weights: For each renamed, transposed or fused parameter of the candidate, which of the
            reference's it is made of: `{"qkv.weight": ["q.weight", "k.weight", "v.weight"]}`.
            They are then loaded into it. Default: pair them by name, then by value.
        diagnose: After a failure, look for the module where it starts and for its cause.
        scope: `"auto"` judges the whole model, and each module that both sides have, on the same
            inputs. `"model"` and `"modules"` judge only the one or the other.
        contract: What the candidate promises, such as `{"dtypes": ["float16"], "shapes": "fixed",
            "overwrites": ["logits"], "omits": ["pooler_output"], "detaches": ["accuracy"],
            "outputs": ["out"], "quantizes": {"weight": "int8"}}`. Every key is optional.
        effort: How far the probes search: `"quick"` for each commit, `"normal"`, or `"thorough"`,
            which adds very large sizes, many calls and seeded random combinations.
        ranks: Run the candidate as so many processes of torch.distributed. It is then a function
            that each calls with a copy of the reference, and that returns that rank's module.
            In a group of your own, leave this out and call `compare` on every rank.
        accepted: A file from `parity accept`. The differences in it pass, until they grow.
        vary: Values to try as well, by keyword of both sides or by parameter of that function:
            `{"page": [4, 16], "label_smoothing": [0.1]}`.
        progress: During a long comparison, say every ten seconds what is running and how long is
            left: `True` for stderr, or a function that takes each line.

    Returns:
        A report. Its `verdict` is `pass`, `fail`, `inconclusive` or `error`; print it for more.

    Raises:
        SpecError: An argument is wrong. A mismatch or a crash of either side is a verdict instead.

    Example:
        >>> import torch
        >>> x = torch.randn(8, 64)
        >>> report = compare(torch.nn.GELU(), torch.nn.GELU(approximate="tanh"), args=(x,))
        >>> print(report.verdict)
        fail
    """
    from parity.checks.case import check_pair
    from parity.comparison.from_modules import pair_of_modules
    from parity.comparison.inputs_function import InputsFunction, is_inputs_function
    from parity.comparison.pair import Pair
    from parity.comparison.recipes import Optimized, Recipe
    from parity.diagnosis.accepted_cause import with_accepted_causes
    from parity.diagnosis.diagnoser import Diagnoser
    from parity.sides.devices import in_a_group
    from parity.sides.environment import describe_environment
    from parity.sides.isolation import isolated
    from parity.sides.memory import give_back
    from parity.sides.torch.titles import title

    start = time.perf_counter()
    if (candidate is None) == (optimize is None):
        raise SpecError.at("candidate", "Give either a candidate, or `optimize` to make one.")
    other: Any = candidate if optimize is None else optimize
    for role, side in (("reference", reference), ("optimize" if optimize else "candidate", other)):
        if not (callable(side) or (role == "candidate" and isinstance(side, Recipe))):
            raise SpecError.at(role, f"Got {shown(side)}, but a module or a callable is needed.")
    stated = {"dtype": dtype, "device": device, "checks": checks, "mode": mode}
    options = {
        "model": "compare",
        "candidate": {
            "weights": weights or {},
            "ranks": ranks,
            "contract": validate(Contract, contract or {}, "contract"),
        },
        "scope": scope,
        "effort": effort,
        "tolerance": tolerance,
        "probes": probes,
        "seed": seed,
        "diagnose": diagnose,
        "accepted": accepted,
        "vary": vary or {},
    }
    spec = validate(Spec, options | {key: v for key, v in stated.items() if v is not None})

    inputs = InputsFunction(args, spec.seed, kwargs or {}) if is_inputs_function(args) else None
    if inputs:
        with isolated():
            args, kwargs = inputs.given()
    arguments = args if isinstance(args, tuple | list) else (args,)
    # The values may be tensors, which a report cannot hold.
    listed = {name: list(map(shown, values)) for name, values in spec.vary.items()}
    spec, values = spec.model_copy(update={"vary": listed}), spec.vary

    def pair_of(first: Callable[..., Any], second: Callable[..., Any], options: Spec) -> Pair:
        told = Progress(listener, provisional=True)
        try:
            pair = pair_of_modules(first, second, arguments, kwargs or {}, options, told)
            return replace(pair, inputs=inputs, vary=values)
        except SpecError:
            raise
        except Exception as error:
            reason = f"The two sides cannot be copied and paired ({describe(error)})."
            raise SpecError.at("", f"{reason} Each needs real, initialised weights.") from error

    def checked_case(pair: Pair) -> tuple[CaseReport, bool]:
        with closing(pair.candidate):
            checked = check_pair(
                pair, with_accepted_causes, name=title(pair.reference.plain), model="compare"
            )
            report = Diagnoser().diagnose(checked) if diagnose else checked.report
        return report, pair.reference.is_large

    with isolated(), _listening(progress) as listener:
        pair_with = partial(pair_of, reference)
        other = Optimized(optimize) if optimize and not ranks else other
        if isinstance(other, Recipe):
            case, large = checked_case(other.pair(reference, spec, pair_of))
        elif spec.candidates[0].ranks or in_a_group():
            from parity.comparison.over_ranks import check_over_ranks

            case, large = check_over_ranks(reference, other, spec, pair_with, checked_case)
        else:
            case, large = checked_case(pair_with(other, spec))
    if large:
        give_back()
    seconds = round(time.perf_counter() - start, 3)
    described = spec.model_dump(mode="json") | {
        "reference": {"name": case.reference.name},
        "candidate": {"name": case.candidate.name}
        | (
            {"contract": spec.candidates[0].contract.model_dump(mode="json", exclude_unset=True)}
            if contract
            else {}
        ),
        "dtype": case.reference.dtype,
        "device": case.reference.device,
        "checks": case.checks,
    }
    case = case.model_copy(update={"seconds": seconds})
    return assemble(described, [case], describe_environment(), seconds)


def assert_parity(
    reference: Callable[..., Any],
    candidate: "Callable[..., Any] | Recipe | None" = None,
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    **options: Any,
) -> Report:
    """Run `compare` in a test, and raise unless the verdict is `pass`.

    Args:
        reference: The implementation that you trust: a module, or any callable.
        candidate: The one to check. It takes the same arguments and holds the same weights.
        args: Positional arguments for both: a tuple, or one value.
        kwargs: Keyword arguments for both.
        **options: `dtype`, `device`, `checks`, `tolerance`, `probes`, `seed`, `mode`, `weights`,
            `diagnose`, `scope`, `contract`, `effort`, `ranks`, `accepted`, `vary`, `optimize` and
            `progress`, as for `compare`.

    Returns:
        The passing report.

    Raises:
        AssertionError: The verdict is not `pass`. The message is the whole report.
        SpecError: An argument is wrong.

    Example:
        >>> import torch
        >>> x = torch.randn(8, 64)
        >>> report = assert_parity(torch.nn.SiLU(), lambda x: x * x.sigmoid(), x, dtype="bfloat16")
    """
    __tracebackhide__ = True
    report = compare(reference, candidate, args, kwargs, **options)
    if report.verdict != Verdict.PASS:
        raise AssertionError(str(report))
    return report


def from_dump(path: str | os.PathLike[str]) -> "Recipe":
    """Make a candidate from the tensors that another implementation wrote out during one pass.

    Give `compare` the inputs of that pass. Tensors are paired with the reference's by value, so
    their names do not matter.

    Args:
        path: A safetensors, npz or `.pt` file, or a folder of those or of npy files, such as
            SGLang writes. Of a `.pt` file only tensors and plain values are loaded.

    Raises:
        SpecError: It cannot be read.
    """
    from parity.dumps.side import DumpFile

    return DumpFile(os.fspath(path))


def from_jax(fn: Callable[..., Any], params: Any) -> Callable[..., Any]:
    """Make either side of a comparison from a JAX or Flax function, with its gradients.

    Args:
        fn: It is called as `fn(params, *args, **kwargs)`, with an array for each torch tensor.
        params: A tree of arrays, which are copied. Each is paired with the other side's weight
            by name or by value; `weights` names it by its path, as in `params.Dense_0.kernel`.

    Returns:
        A torch module.
    """
    if not callable(fn):
        raise SpecError.at("fn", f"Got {shown(fn)}, but a function of (params, *args) is needed.")
    if find_spec("jax") is None:
        raise SpecError.at("fn", "JAX is not installed. Install it with: pip install jax")
    from parity.sides.jax.module import as_torch_module

    return as_torch_module(fn, params)
