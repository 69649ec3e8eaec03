"""Judges each dumped tensor on what the dump itself has before it, so that no error piles up.

The oracle and the reference are run with each paired value replaced by the dump's, once it has been
noted. Every step then starts from the candidate's own numbers.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from parity.dumps.pairing import Match, distance, pair_values, whole_match
from parity.dumps.values import Rows, Value, around, trace_values, upstream
from parity.judge.auto import judge
from parity.judge.budget import judge_budget
from parity.judge.dtypes import rounding_unit, smallest_step
from parity.judge.evidence import Evidence
from parity.judge.fixed import judge_fixed
from parity.judge.rule import Rule
from parity.judge.sample import ErrorAndLimit, Sample
from parity.judge.statistics import Distance
from parity.judge.statistics import distance as error_of
from parity.judge.thresholds import (
    CLEARLY_NEARER,
    ONE_ROUNDING,
    ORDER_OF_SUMS,
    PRECISION_MULTIPLES,
    STEP_MULTIPLE,
    STEP_ROUNDINGS,
)
from parity.report.base import Verdict
from parity.report.tensors import TensorRow
from parity.sides.request import Request
from parity.sides.torch.calls import Invocation
from parity.sides.torch.instance import Instance
from parity.sides.torch.observers.module_log import Place, visit_pass

# Setting a look-alike aside can uncover another. No dump that was tried needed a third round.
_ROUNDS = 3
# Two numbers fitted to a column of fewer rows than this would explain much of any error.
_FEWEST_ROWS = 8
# The size of so many rounding errors varies by about 3% from one draw to the next.
_FEWEST_ELEMENTS = 512
# Neighbouring values of a residual stream are further apart than this share of their size.
_GROSS = 0.1


@dataclass(eq=False)
class Replay:
    tensors: Mapping[str, Tensor]
    #: A fresh copy of the reference, which is changed to find what each value is computed from.
    traced: Instance
    reference: Instance
    oracle: Instance
    request: Request
    rule: Rule
    #: Whose rounding the dump may have.
    dtype: torch.dtype

    def __post_init__(self) -> None:
        self.values = trace_values(self.traced, self.request)
        self.matches = pair_values(self.values, self.tensors, self._biases())
        #: Look-alikes: tensors that are near a value, but not what the next modules were given.
        self.look_alikes: dict[Value, Match] = {}
        #: Values whose bias is missing in the dump, and is never added.
        self.without_bias: list[Value] = []
        self._settle()
        for correction in (self._pair_as_in_other_layers, self._pair_other_source):
            if self.failing and correction(self.failing[0]):
                self._settle()
        if self.failing[1:] and not self.rows[self.failing[0]].relative < _GROSS:
            self._pair_again(self.failing[0])
            self._settle()
        self._find_missing_biases()

    def _settle(self) -> None:
        """Judge the current pairs, and drop those that prove to be look-alikes."""
        self._pair_results()
        self._judge()
        for _ in range(_ROUNDS):
            if not self._set_look_alikes_aside():
                break

    @property
    def _dumped_kinds(self) -> set[object]:
        """The kinds of value that the dump has, and has right, in some layer."""
        return {value.kind for value, row in self.rows.items() if row.verdict == Verdict.PASS}

    def _pair_as_in_other_layers(self, wrong: Value) -> bool:
        """A wrong output may have been paired with the module's input. If other layers have the
        output dumped and not the input, pair it with the output."""
        kinds = self._dumped_kinds
        for value in () if wrong.kind in kinds else self.values:
            is_next = wrong in value.sources and value.shape == wrong.shape
            if is_next and value.kind in kinds and value not in self.matches:
                self.matches[value] = self.matches.pop(wrong)
                return True
        return False

    def _pair_other_source(self, wrong: Value) -> bool:
        """The dump may hold both a module's right input and a wrong one that it was given. If that
        one explains the output, pair it with the input."""
        sources = [value for value in wrong.sources if value in self.matches]
        for source, match in pair_values(sources, self.unpaired, {}).items():
            other = self._run_with({source: match})
            if not self._fails(wrong, other[wrong]):
                self.matches[source] = match
                return True
        return False

    def _run_with(self, matches: Mapping[Value, Match]) -> dict[Value, Tensor]:
        given = self._found | {value: match.tensor(value) for value, match in matches.items()}
        return self.run(self.oracle, lambda value, _: given[value])

    def _fails(self, value: Value, exact: Tensor) -> bool:
        """Whether it would fail if the oracle gave `exact`, and the reference's error stayed."""
        rounded = exact + (self._rounded[value] - self._exact[value])
        row = self._row(value, exact, rounded.to(self._rounded[value]))
        return row is not None and row.verdict == Verdict.FAIL

    def _pair_again(self, first: Value) -> None:
        """After a gross fault, nothing is near the reference's values. So pair the later ones
        again, in a pass that goes on from the dump's wrong tensor."""
        later = {value.place: value for value in self.values[self.values.index(first) + 1 :]}
        earlier = {v: match for v, match in self.matches.items() if v.place not in later}

        def visit(place: Place, maker: str, tensor: Tensor) -> None:
            if (value := by_place.get(place)) is not None:
                _put(value, self._found[value], tensor)
            elif (value := later.get(place)) is not None and tensor.shape == value.shape:
                value.sample = value.rows.sample(tensor.reshape(value.rows.count, -1))

        by_place = {value.place: value for value in earlier}
        visit_pass(self.reference, replace(self.request, grad=False), visit)
        again = pair_values(self.values, self.tensors, self._biases())
        self.matches = earlier | {v: match for v, match in again.items() if v.place in later}
        self.look_alikes = {v: m for v, m in self.look_alikes.items() if v.place not in later}

    def _biases(self) -> dict[Value, Tensor]:
        found, modules = {}, dict(self.traced.module.named_modules())
        for value in self.values:
            bias = getattr(modules[value.maker], "bias", None)
            if isinstance(bias, Tensor) and bias.ndim == 1 and not value.place.is_input:
                bias = bias.detach().cpu().to(torch.promote_types(bias.dtype, torch.float32))
                if len(bias) == value.shape[-1]:
                    found[value] = bias
                elif value.shape[1:2] == bias.shape:
                    found[value] = bias.view(-1, *[1] * (len(value.shape) - 2))
        return found

    @property
    def unpaired(self) -> dict[str, Tensor]:
        pieces = (piece for match in self.matches.values() for piece in match.pieces)
        used = {name for piece in pieces for name in piece.reading.names}
        return {n: t for n, t in self.tensors.items() if n not in used and t.is_floating_point()}

    @property
    def unjudged(self) -> list[Value]:
        """The values on the way to the model's result that no paired one is computed from."""
        left = upstream(v for v in self.values if v.is_result) - upstream(self.matches)
        return [value for value in self.values if value in left]

    def _pair_results(self) -> None:
        """A result may be too wrong to be recognised, and still be known by its width or NaNs."""
        for value in (value for value in self.unjudged if value.is_result and self.matches):
            width, rows = value.shape[-1], value.rows
            is_unique = all(v.is_result or v.shape[-1] != width for v in self.values)
            # A serving engine computes logits for the last token of each prompt only.
            ends = (
                {at // value.shape[-2]: at for at in rows.real or range(rows.count)}
                if len(value.shape) == 3
                else {}
            )
            for name, tensor in self.unpaired.items():
                if tensor.shape[-1:] != (width,) or not (is_unique or tensor.isnan().any()):
                    continue
                if tensor.numel() == width * len(ends) < value.shape.numel():
                    value.rows = Rows(rows.count, tuple(ends.values()))
                elif tensor.numel() not in (value.shape.numel(), width * len(rows.real or ())):
                    continue
                self.matches[value] = whole_match(value, name, tensor)
                break
        self.matches = {v: self.matches[v] for v in self.values if v in self.matches}

    def run(
        self,
        instance: Instance,
        instead: Callable[[Value, Tensor], Tensor | None] | None = None,
        calling: Callable[[Invocation], None] = lambda _: None,
    ) -> dict[Value, Tensor]:
        """What it computes for each paired value. It goes on with the dump's tensor, or with what
        `instead` gives; None leaves it its own."""
        by_place, computed = {value.place: value for value in self.matches}, {}

        def visit(place: Place, maker: str, tensor: Tensor) -> None:
            if (value := by_place.get(place)) is None or tensor.shape != value.shape:
                return
            own = computed[value] = tensor.detach().to("cpu", copy=True)
            if (given := instead(value, own) if instead else self._found[value]) is not None:
                _put(value, given, tensor)

        visit_pass(instance, replace(self.request, grad=False), visit, calling)
        return computed

    def _judge(self) -> None:
        self._found = {value: match.tensor(value) for value, match in self.matches.items()}
        self._exact = self._rounded = self.run(self.oracle)
        if self.reference is not self.oracle:
            with _plain_attention():
                self._rounded = self.run(self.reference)
        reached = self._exact.keys() & self._rounded.keys()
        self.matches = {v: match for v, match in self.matches.items() if v in reached}
        rows = {v: self._row(v, self._exact[v], self._rounded[v]) for v in self.matches}
        self.rows = {value: row for value, row in rows.items() if row}

    def sample(self, value: Value) -> Sample:
        return Sample(
            name=self.matches[value].name,
            kind="output",
            reference=self._rounded[value],
            candidate=self._found[value],
            real=value.real(),
        )

    def _row(self, value: Value, exact: Tensor, rounded: Tensor) -> TensorRow | None:
        sample, rule = replace(self.sample(value), reference=rounded), self.rule
        if rule.budget:
            return judge_budget(sample, rule.budget, logits=value.is_result)
        if closeness := rule.closeness(sample):
            return judge_fixed(replace(sample, candidate=sample.candidate.to(rounded)), closeness)
        dtype, noise = max(self.dtype, sample.candidate.dtype, key=rounding_unit), Distance()
        if dtype.itemsize > 2:
            noise = error_of(rounded, exact, sample.real) * ORDER_OF_SUMS
        row = judge(sample, Evidence(oracle=exact, dtype=dtype, noise=noise))
        if dtype.itemsize > 2 or not row.ratio <= 1:
            return row
        typical = _typical_row(value, sample, exact, dtype)
        return sample.row(typical) if typical and typical.ratio > row.ratio else row

    @property
    def failing(self) -> list[Value]:
        return [value for value, row in self.rows.items() if row.verdict == Verdict.FAIL]

    def _dump_follows(
        self, value: Value, other: Mapping[Value, Tensor], doubted: Collection[Value] = ()
    ) -> bool:
        """Whether the dump's tensors that depend on `value` are nearer to the `other` pass than to
        the usual one. The `doubted` may be paired wrongly, so they need a wider margin."""
        reached = {value}
        for later in self.values[self.values.index(value) + 1 :]:
            if not reached.isdisjoint(later.sources):
                reached.add(later)
                if later in other:
                    found, first, second = (
                        later.real_rows(each[later]) for each in (self._found, self._exact, other)
                    )
                    gaps = distance(found, first), distance(found, second)
                    if max(gaps) > (2 if later in doubted else CLEARLY_NEARER) * min(gaps):
                        return gaps[1] < gaps[0]
        return False

    def _set_look_alikes_aside(self) -> bool:
        """A dump has tensors that are near a module's output without being it, such as a query
        after its rotation. Unlike a wrong output, these did not go on into the next modules."""
        failing, kept_own = set(self.failing), []

        def instead(value: Value, own: Tensor) -> Tensor | None:
            # It may have failed only by following a look-alike.
            if value in failing and self._fails(value, own):
                kept_own.append(value)
                return None
            return self._found[value]

        other = self.run(self.oracle, instead) if failing else {}
        aside = [value for value in kept_own if self._dump_follows(value, other, kept_own)]
        for value in aside:
            self.look_alikes[value] = self.matches.pop(value)
        if aside:
            self._judge()
        return bool(aside)

    def _find_missing_biases(self) -> None:
        """An output that was dumped before its bias is wrong if no later kernel adds that."""
        early = {v: replace(m, bias=None) for v, m in self.matches.items() if m.bias is not None}
        other = self._run_with(early) if early else {}
        self.without_bias = [value for value in early if self._dump_follows(value, other)]
        if self.without_bias:
            self.matches |= {value: early[value] for value in self.without_bias}
            self._judge()

    @cached_property
    def stretches(self) -> dict[Value, list[Value]]:
        """For each paired value, the unpaired ones that it is the first to be computed from."""
        found, covered = {}, set(self.rows)
        order = {value: at for at, value in enumerate(self.values)}
        for value in self.rows:
            new = upstream([value], covered.__contains__) - {value}
            found[value] = sorted(new, key=order.__getitem__)
            covered |= new
        return found

    def culprit(self, value: Value) -> str:
        """The innermost module that holds what is likely to have made `value` wrong."""
        stretch, kinds = [v for v in self.stretches[value] if not v.is_simple], self._dumped_kinds
        # If the dump has this tensor for other layers, it has it here, wrong beyond recognition.
        if lost := [each for each in stretch if each.kind in kinds]:
            value, earlier = lost[0], upstream(lost[:1])
            stretch = [each for each in stretch if each in earlier]
        elif self._is_off_by_channel(value):
            stretch = []
        else:  # A bias that is added late is added here.
            paired = (each for each in value.sources if each in self.matches)
            stretch += [each for each in paired if self.matches[each].bias is not None]
        # An activation is named only if the search for a cause finds another one.
        return around([value.maker, *(v.maker for v in stretch if not self._is_activation(v))])

    def _is_activation(self, value: Value) -> bool:
        module = self.reference.submodule(value.maker)
        return not [*module.children(), *module.parameters()]

    def _is_off_by_channel(self, value: Value) -> bool:
        """Whether the error is a gain and an offset by channel, as from a wrong weight or bias."""
        exact, rounded, found = (
            value.real_rows(each[value]) for each in (self._exact, self._rounded, self._found)
        )
        x, error = exact - exact.mean(0), (found - exact) - (found - exact).mean(0)
        left = error - x * ((x * error).sum(0) / x.square().sum(0)).nan_to_num()
        rounding = (rounded - exact).norm() + rounding_unit(self.dtype) * exact.norm()
        return len(x) >= _FEWEST_ROWS and bool(left.norm() < PRECISION_MULTIPLES.rms / 2 * rounding)


@contextmanager
def _plain_attention() -> Iterator[None]:
    """A sound port may round its scores to 16 bits, which torch's fused attention does not."""
    before = torch.backends.cuda.fp16_bf16_reduction_math_sdp_allowed()
    torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(True)
    try:
        with sdpa_kernel(SDPBackend.MATH):
            yield
    finally:
        torch.backends.cuda.allow_fp16_bf16_reduction_math_sdp(before)


def _typical_row(
    value: Value, sample: Sample, oracle: Tensor, dtype: torch.dtype
) -> ErrorAndLimit | None:
    """One step rounds only a few times, and a median hardly varies. So this limit can be tighter
    than the one on a whole model's error."""
    exact, rounded, found = map(value.real_rows, (oracle, sample.reference, sample.candidate))
    if len(exact) < _FEWEST_ROWS or exact.numel() < _FEWEST_ELEMENTS:
        return None
    size, own, error = (
        float(t.norm(dim=1).nanmedian()) / math.sqrt(t.shape[1])
        for t in (exact, rounded - exact, found - exact)
    )
    rounding = ONE_ROUNDING * (rounding_unit(dtype) * size + smallest_step(dtype))
    limit = math.hypot(STEP_MULTIPLE * own, STEP_ROUNDINGS * rounding)
    origin = f"{STEP_MULTIPLE:g} times the reference's error in a typical row"
    return ErrorAndLimit("precision", error, limit, origin) if math.isfinite(limit) else None


def _put(value: Value, given: Tensor, tensor: Tensor) -> None:
    if (real := value.real()) is not None:
        given = given.to(tensor).where(real.to(tensor.device), tensor)
    # Through `data`, the change also reaches a residual that holds this tensor.
    tensor.data = torch.empty_like(tensor).copy_(given)
