"""Judges a trial in its whole scope: the model, each module of it, and the error that repeats.

At the end of a deep model, the rounding of every layer buries a fault in one. Alone, and on the
same inputs, a module's fault is as plain as in a model of one layer.
"""

import time
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from statistics import median

from parity.comparison.compensation import follow_outwards
from parity.comparison.derived import weight_factor_rows
from parity.comparison.errors import float_keys
from parity.comparison.module_pairs import ModulePair, module_pairs
from parity.comparison.pair import Pair
from parity.comparison.repeated import repeatable_rows
from parity.comparison.rows import Comparison, severity
from parity.comparison.trial import Trial
from parity.core.errors import Crash, describe
from parity.judge.statistics import identical
from parity.judge.thresholds import MOVED_WORK
from parity.report.base import Verdict
from parity.report.schema import Gap, ModuleResult
from parity.report.tensors import TensorRow, is_gradient
from parity.sides.memory import give_back_if_grown
from parity.sides.request import ModuleCall
from parity.sides.torch.calls import layer_pattern
from parity.sides.torch.observers.blocks import block_names
from parity.spec.contract import is_under

# What else can go wrong alone, such as a NaN or a missing gradient, the whole model shows as well.
_NUMERICAL = frozenset({"logic", "precision", "slope", "repeatable", "tolerance", "budget"})
# A large model's probes take about as long as judging this many of its blocks.
_PROBES_IN_BLOCKS = 25
_MADE_UP_FOR = "a module around it makes up for the difference"


@dataclass(frozen=True)
class FailedModule:
    #: Its dotted name in the reference.
    name: str
    pair: Pair
    #: The whole model's.
    trial: Trial


@dataclass
class Scope:
    """What the modules of one trial showed. The whole model's rows stay in its comparison."""

    #: Modules that are known to differ. Those around them are not judged either.
    passed_over: Collection[str] = ()
    #: Modules with the same code and the same bits on both sides. Probes skip them.
    unchanged: set[str] = field(default_factory=set)
    failed: FailedModule | None = None
    #: How many calls of modules were compared, and how many of them were not equal to the bit.
    compared: int = 0
    differing: int = 0
    results: list[ModuleResult] = field(default_factory=list)
    #: The row nearest its limit among the modules that passed.
    closest: TensorRow | None = None
    #: By name, modules whose result differs by work that was moved.
    compensated: list[str] = field(default_factory=list)
    #: Those of them that differ by little. If a module around one fails, nothing made up for it.
    slightly_off: list[FailedModule] = field(default_factory=list)
    gaps: list[Gap] = field(default_factory=list)
    #: The first of each kind that holds other code, and that agrees, as do its parts.
    to_search: dict[str, Pair] = field(default_factory=dict)
    #: The whole model is large, and is still to be asked the further questions, cut down.
    postponed: bool = False
    #: By `layer_pattern`, the blocks of a large model that were judged and differ only in parts.
    judged_blocks: set[str] = field(default_factory=set)


def judge_scope(pair: Pair, comparison: Comparison) -> Scope:
    """Look closer at a comparison that has not failed as a whole."""
    scope, trial, wanted, evidence = Scope(), comparison.trial, pair.plan.scope, comparison.evidence
    by_tolerance = not pair.rule.is_automatic and wanted != "modules"
    if by_tolerance or not (trial.precision and trial.finite):
        return scope
    # Where the real code was judged in a wider format, that has shown any fault of logic.
    is_open = wanted == "modules" or pair.original.evidence.why_logic_is_open is not None
    if trial.probe is not None:
        if is_identical(comparison):
            return scope
        # Only a 16-bit kernel's code is watched again under each probe.
        if not (is_open := is_open or (pair.dtype.itemsize <= 2 and evidence.runs_other_code)):
            return scope
    if wanted != "model":
        scope = judge_modules(pair, comparison, logic=is_open, unchanged=pair.unchanged_modules)
    covered = pair.dtype.itemsize > 2 and not (
        is_open and (evidence.used_oracle or not trial.probe)
    )
    if scope.compared and pair.reference.is_large and not pair.costly:
        # Skip the whole model's reruns: they are slow, and the modules cover nearly all the code.
        covered = True
        scope.postponed = trial.probe is None and is_open and wanted != "modules"
    if wanted != "modules" and not scope.failed and not covered:
        ask_further_questions(pair, comparison)
    return scope


def judge_modules(
    pair: Pair,
    comparison: Comparison,
    *,
    logic: bool = True,
    passed_over: Collection[str] = (),
    unchanged: set[str] | None = None,
) -> Scope:
    """Without `logic`, the candidate's modules are not run widened."""
    scope = Scope(passed_over=passed_over, unchanged=set() if unchanged is None else unchanged)
    if pair.reference.abilities.modules and pair.candidate.abilities.parts:
        _judge_modules(pair, comparison, "", (), scope, logic)
    return scope


def ask_further_questions(pair: Pair, comparison: Comparison) -> None:
    if pair.rule.is_automatic and not comparison.failed:
        comparison.merge(repeatable_rows(comparison, lambda: pair.changeable))
    if pair.rule.is_automatic and not (comparison.failed or comparison.evidence.quantised):
        comparison.merge(weight_factor_rows(comparison))


def _judge_modules(
    pair: Pair,
    comparison: Comparison,
    prefix: str,
    outer: Sequence[tuple[Comparison, ModuleCall]],
    scope: Scope,
    logic: bool,
) -> None:
    """Inner modules come first, so that the innermost one at fault is named."""
    with _gap_if_it_raises(f"the modules of {prefix[:-1] or 'the model'}", scope):
        blocks = _Blocks(pair if not outer and pair.reference.is_large else None)
        probed = (outer[-1][0] if outer else comparison).trial.probe is not None
        names = (name for name, _ in pair.reference.plain.named_modules())
        only = {n for n in names if not is_under(prefix + n, scope.unchanged)} if probed else None
        for module in module_pairs(pair, comparison, logic=logic, only=only):
            if isinstance(module, Gap):
                scope.gaps.append(
                    module.model_copy(update={"what": layer_pattern(prefix) + module.what})
                )
                continue
            name, around = prefix + module.call.name, [(comparison, module.call), *outer]
            with _gap_if_it_raises(name, scope), blocks.judging(name):
                _judge_with_parts(module, name, around, scope, logic, is_block=name in blocks.names)
                scope.compared += 1
                if logic and comparison.trial.probe is None and not module.pair.plan.same_code:
                    _keep_to_search(name, module.pair, scope)
            if scope.failed:
                return


def _keep_to_search(name: str, pair: Pair, scope: Scope) -> None:
    doubted = any(is_under(gap.what.removesuffix(" alone"), [name]) for gap in scope.gaps)
    known = any(is_under(layer_pattern(each), [layer_pattern(name)]) for each in scope.to_search)
    if not (scope.failed or doubted or known or pair.reference.is_large):
        scope.to_search[name] = pair


class _Blocks:
    """A large model's blocks, for saying how far the work is."""

    def __init__(self, pair: Pair | None) -> None:
        self._pair, self._seconds = pair, list[float]()
        self.names = list(block_names(pair.reference.plain)) if pair else []

    @contextmanager
    def judging(self, name: str) -> Iterator[None]:
        if self._pair is None:
            yield
            return
        progress, start = self._pair.candidate.progress, time.monotonic()
        number = self.names.index(name) + 1 if name in self.names else 0
        progress.block = f"{name} ({number} of {len(self.names)})" if number else name
        yield
        if self._pair.reference.is_streamed:
            give_back_if_grown()  # A block's refusals hold its runs in cycles.
        if number and progress.probe is None:
            self._seconds.append(time.monotonic() - start)
            probes = _PROBES_IN_BLOCKS if self._pair.plan.effort != "quick" else 0
            progress.expect(median(self._seconds) * (len(self.names) - number + probes))


def _judge_with_parts(
    module: ModulePair,
    name: str,
    around: Sequence[tuple[Comparison, ModuleCall]],
    scope: Scope,
    logic: bool,
    *,
    is_block: bool,
) -> None:
    pair, before, probe = module.pair, scope.differing, around[-1][0].trial.probe
    # The code around the parts has been judged in an earlier block, so the parts are enough.
    known = is_block and pair.plan.same_code and layer_pattern(name) in scope.judged_blocks
    if known:
        _judge_modules(pair, pair.original, f"{name}.", around, scope, logic)
        if scope.failed or scope.differing > before:
            return
    if is_identical(pair.original):
        # A part's result may be so small beside the rest that rounding takes its error away.
        if not (known or module.is_same):
            _judge_modules(pair, pair.original, f"{name}.", around, scope, logic)
        if module.is_same and probe is None:
            scope.unchanged.add(name)
        backward = 0.0 if pair.original.candidate.backward else None
        if not scope.failed:
            scope.results.append(ModuleResult(name=name, forward=0.0, backward=backward))
        scope.judged_blocks.discard(layer_pattern(name))
        return
    if not known:
        _judge_modules(pair, pair.original, f"{name}.", around, scope, logic)
    in_parts = scope.differing > before and pair.plan.same_code
    scope.differing += 1
    # Under a probe, the code around a part that differs is judged only if new.
    judged = not (in_parts and probe is not None)
    if judged and not (scope.failed or any(is_under(n, [name]) for n in scope.passed_over)):
        _judge_module(pair, name, around, scope)
        scope.results.append(_result(name, pair.original.rows, scope))
    if is_block and in_parts:
        scope.judged_blocks.add(layer_pattern(name))


@contextmanager
def _gap_if_it_raises(name: str, scope: Scope) -> Iterator[None]:
    """A module may be impossible to copy or to call alone, in a model that is sound."""
    try:
        yield
    except Crash:
        raise
    except Exception as error:
        why = f"it could not be run by itself ({describe(error)[:120]})"
        scope.gaps.append(Gap(what=f"{name} alone", why=why))


def is_identical(comparison: Comparison) -> bool:
    candidate = comparison.candidate
    for grad in (True, False) if candidate.grad else (False,):
        if not grad and candidate.grad and (not comparison.trial.no_grad or candidate.modes_agree):
            break
        expected, found = comparison.reference.result(grad), candidate.result(grad)
        if not all(identical(expected[key], found[key]) for key in float_keys(expected, found)):
            return False
    return True


def fails_alone(pair: Pair) -> bool:
    """For the pair of one module."""
    comparison = pair.original
    comparison.rows[:] = [
        row
        for row in comparison.rows
        if row.question in _NUMERICAL and (row.kind == "output" or is_gradient(row.kind))
    ]
    ask_further_questions(pair, comparison)
    return comparison.failed


def _judge_module(
    pair: Pair, name: str, around: Sequence[tuple[Comparison, ModuleCall]], scope: Scope
) -> None:
    comparison = pair.original
    if not fails_alone(pair):
        rows = [row.model_copy(update={"module": name}) for row in comparison.rows]
        passed = (row for row in (*rows, scope.closest) if row and row.verdict == Verdict.PASS)
        scope.closest = max(passed, key=severity, default=None)
    elif (found := follow_outwards(pair, around)) == "fault":
        inner = (each for each in scope.slightly_off if each.name.startswith(f"{name}."))
        scope.failed = next(inner, FailedModule(name, pair, around[-1][0].trial))
        scope.compensated = [each for each in scope.compensated if each != scope.failed.name]
    else:
        worst = max(comparison.rows, key=severity)
        why = f"it differs by {worst.relative:.1%}"
        if found == "compensated":
            scope.compensated.append(name)
            if all(row.relative < MOVED_WORK for row in comparison.rows if row.kind == "output"):
                scope.slightly_off.append(FailedModule(name, pair, around[-1][0].trial))
        else:
            why += (
                ", and has too little effect on the model's result to tell whether a later module "
                "makes up for that; use trained weights or a wider dtype, or compare it by itself"
            )
        cleared_by = _MADE_UP_FOR if found == "compensated" else None
        scope.gaps.append(
            Gap(what=f"{name} alone", why=why, seen=worst.ratio, cleared_by=cleared_by)
        )


def _result(name: str, rows: Sequence[TensorRow], scope: Scope) -> ModuleResult:
    def worst(gradients: bool) -> float | None:
        own = (row for row in rows if is_gradient(row.kind) == gradients)
        return None if (row := max(own, key=severity, default=None)) is None else row.ratio

    note = next(
        (gap.cleared_by or gap.why for gap in scope.gaps if gap.what == f"{name} alone"), ""
    )
    return ModuleResult(name=name, forward=worst(False) or 0.0, backward=worst(True), note=note)
