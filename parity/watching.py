"""Checks chosen calls of a model, or of a function, inside the user's own program."""

import inspect
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from typing import Any, Self

import torch
from torch import nn

from parity.checks.case import case_error
from parity.comparison.live import Live
from parity.comparison.recipes import Optimized
from parity.core.errors import SpecError, shown
from parity.core.settings import validate
from parity.library import compare
from parity.report.assembly import assemble
from parity.report.figures import plural
from parity.report.schema import CaseReport, Report, SideReport, Verdict
from parity.report.summary import error_summary
from parity.sides.environment import describe_environment
from parity.sides.example import Example
from parity.sides.inputs import snapshot
from parity.sides.torch.calls import Invocation, intercepted, is_intercepted
from parity.sides.torch.live import Follower, apart_from_the_program, autocast_dtype, is_recomputing
from parity.spec.schema import Spec


def watch(
    reference: Callable[..., Any],
    model: Callable[..., Any] | None = None,
    calls: Iterable[int] | int = 0,
    **options: Any,
) -> "Watched":
    """Check some calls of `model` in your own program, on its batches and its current weights.

    The checks run on copies, so the program's weights, gradients and random numbers stay the same.

    Args:
        reference: The implementation that you trust. It is given the model's weights at each check.
        model: The module or function that your program calls. With `optimize`, leave it out: the
            program then calls the reference.
        calls: Which calls to check, counted from 0. Each micro-batch is one.
        **options: The keywords of `compare`. Here `probes` is `"none"` by default, and `mode` is
            the model's at that call.

    Returns:
        A context manager, whose `report` has a case for each of `calls`. Call it in the place of
        a function.

    Raises:
        SpecError: An argument is wrong. A check that goes wrong is a verdict, and stops nothing.
    """
    if (model is None) == (options.get("optimize") is None):
        raise SpecError.at("model", "Give either the model to watch, or `optimize`.")
    for role, side in (("reference", reference), ("model", reference if model is None else model)):
        if not callable(side):
            raise SpecError.at(role, f"Got {shown(side)}, but a module or a callable is needed.")
    numbers = list(calls) if isinstance(calls, Iterable) else [calls]
    if not numbers or not all(type(number) is int and number >= 0 for number in numbers):
        raise SpecError.at("calls", f"Got {shown(calls)}. List numbers from 0, such as [0, 100].")
    parameters = inspect.signature(compare).parameters.values()
    if odd := options.keys() - {each.name for each in parameters if each.kind == each.KEYWORD_ONLY}:
        raise SpecError.at(min(odd), "watch takes only `calls` and the keywords of compare.")
    return Watched(reference, reference if model is None else model, set(numbers), options)


class Watched:
    def __init__(
        self,
        reference: Callable[..., Any],
        model: Callable[..., Any],
        calls: set[int],
        options: Mapping[str, Any],
    ) -> None:
        stated = {k: v for k, v in options.items() if k in Spec.model_fields and v is not None}
        side = {"weights": options.get("weights") or {}}
        spec = validate(Spec, {"model": "compare", "candidate": side, **stated})
        self._model, self._calls, self._options = model, calls, dict(options)
        optimize = self._options.pop("optimize", None)
        self._candidate = Optimized(optimize) if optimize else model
        self._follower = Follower(reference, model, Spec(model="compare") if optimize else spec)
        self._spec = spec.model_dump(mode="json", exclude={"vary"})  # It may hold tensors.
        self._count, self._cases = 0, dict[int, CaseReport]()
        self._installed = ExitStack()

    def __enter__(self) -> Self:
        if isinstance(self._model, nn.Module):
            self._install(self._model)
        return self

    def __exit__(self, *exception: object) -> None:
        self._installed.close()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            not (isinstance(self._model, nn.Module) and is_intercepted(self._model))
            and self._is_chosen()
        ):
            self._check(args, kwargs)
        return self._model(*args, **kwargs)

    def _install(self, model: nn.Module) -> None:
        def around(invocation: Invocation) -> Any:
            if self._is_chosen():
                self._installed.close()  # Or the model's copies would be watched too.
                try:
                    self._check(invocation.args, invocation.kwargs)
                finally:
                    self._install(model)
            return invocation.run()

        self._installed.enter_context(intercepted({"": model}, around))

    def _is_chosen(self) -> bool:
        if is_recomputing():
            return False
        self._count += 1
        return self._count - 1 in self._calls

    def _check(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> None:
        number, training = self._count - 1, getattr(self._model, "training", False)
        if names := self._follower.left_behind():
            why = (
                f"{names[0]} has been trained, and none of the reference's weights stands for it; "
                "make the reference from a copy of this model, or pair them with `weights`"
            )
            self._cases[number] = _unchecked(number, why)
            return
        given = Example(args=args, kwargs=kwargs)
        tracked = {name for name, tensor in given.tensors().items() if tensor.requires_grad}
        defaults: dict[str, Any] = {
            "probes": "none",
            "mode": "train" if training else "eval",
            "checks": None if training or tracked or torch.is_grad_enabled() else "forward",
        }
        try:
            candidate = Live(self._candidate, autocast_dtype(self._model))
            with apart_from_the_program():
                own = snapshot(given).map(lambda name, t: t.requires_grad_(name in tracked))
                reference, options = self._follower.reference(), defaults | self._options
                report = compare(reference, candidate, own.args, own.kwargs, **options)
        except Exception as raised:
            error = case_error(raised)
            update = {"verdict": Verdict.ERROR, "summary": error_summary(error), "error": error}
            self._cases[number] = _unchecked(number, "").model_copy(update=update)
        else:
            self._cases[number] = report.cases[0]

    @property
    def report(self) -> Report:
        """A case for each chosen call. One that has not come is inconclusive."""
        never = f"it never came; there were {plural(self._count, 'call')}, counted from 0"
        cases = [
            (self._cases.get(number) or _unchecked(number, never)).model_copy(
                update={"index": index, "name": f"call {number}", "parameters": {"call": number}}
            )
            for index, number in enumerate(sorted(self._calls))
        ]
        seconds = sum(case.seconds for case in cases)
        return assemble(self._spec, cases, describe_environment(), seconds)


def _unchecked(number: int, why: str) -> CaseReport:
    return CaseReport(
        name="",
        model="compare",
        verdict=Verdict.INCONCLUSIVE,
        summary=f"No verdict on call {number}: {why}.",
        reference=SideReport(name="the reference"),
        candidate=SideReport(name="the candidate"),
    )
