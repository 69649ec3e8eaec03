"""Causes in attention, all of which are changes to what a softmax is given.

A mask destroys the scores that it hides. So while a mask is in question, the reference's masks
subtract one large number instead, from which both the score and the mask can be read back.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypothesis, Site
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.diagnosis.causes.operations import Alteration, Op
from parity.judge.thresholds import MASKED
from parity.sides.torch.internals import SAFE_SOFTMAX

# Far above any score, and leaves a float64 score exact to 1e-10.
_STEP = 2.0**20
# Finite, so that a padded query with no key gives no NaN.
_HIDDEN = -1e30
_MASK_VALUES = (-1e4, -1e3, -100.0, -50.0, -30.0, -20.0, -10.0)


def _is_softmax(op: Op) -> bool:
    return op.name == "softmax" and op.args[0].ndim > 1


def _is_fill(value: Any) -> bool:
    lone = isinstance(value, int | float) or (isinstance(value, Tensor) and value.numel() == 1)
    return lone and float(value) < MASKED


def _as_steps(value: Any) -> Any:
    """An additive mask with `-_STEP` at its hidden places; anything else as it is."""
    if not isinstance(value, Tensor) or not value.is_floating_point() or not value.numel():
        return value
    low = float(value.detach().min())
    if not low < MASKED or -8 * _STEP < low < -_STEP / 2:
        return value
    hidden = value <= MASKED
    apart = bool((value[hidden] <= max(low / 2, -1e5)).all()) and float(value.max()) < -MASKED
    return value.masked_fill(hidden, -_STEP) if apart else value


def _recoverable(op: Op) -> Any:
    if op.name == "add" and len(op.args) == 2 and op.floats:
        op = op.with_argument(1, "other", _as_steps(op.args[1]))
        return (op if op.in_place else op.with_argument(0, "input", _as_steps(op.args[0]))).run()
    if op.name == "baddbmm" and not op.in_place and op.kwargs.get("beta", 1):
        return op.with_argument(0, "input", _as_steps(op.args[0])).run()
    if op.name == "masked_fill" and _is_fill(op.argument(2, "value")) and op.floats:
        steps = _STEP * op.argument(1, "mask")
        return op.args[0].sub_(steps) if op.in_place else op.args[0] - steps
    if op.name == "where" and len(op.args) == 3:
        method = op.args[0].dtype != torch.bool
        test, kept, other = (op.args[1], op.args[0], op.args[2]) if method else op.args
        if _is_fill(other):
            return kept - _STEP * ~test
        if _is_fill(kept):
            return other - _STEP * test
    return op.run()


@dataclass(frozen=True)
class _Scores:
    """(..., queries, keys), with the mask taken apart."""

    values: Tensor
    hidden: Tensor

    @cached_property
    def ahead(self) -> Tensor:
        """How far each key is past its query, with the first of each lined up."""
        queries, keys = (torch.arange(n, device=self.values.device) for n in self.values.shape[-2:])
        return keys - queries[:, None]

    @property
    def corner(self) -> int:
        """The diagonal that lines the last query up with the last key."""
        return self.values.shape[-1] - self.values.shape[-2]

    @cached_property
    def diagonal(self) -> int | None:
        """Past which keys are hidden; None if attention is not causal."""

        options = sorted({0, self.corner})
        return next((d for d in options if (self.hidden | (self.ahead <= d)).all()), None)

    def future(self, diagonal: int | None) -> Tensor:
        return self.ahead > (self.values.shape[-1] if diagonal is None else diagonal)

    @cached_property
    def padding(self) -> Tensor:
        """Keys that no query sees, although the causal mask would let one."""
        unseen = self.hidden.all(-2, keepdim=True)
        return unseen & ~self.future(self.diagonal).all(-2, keepdim=True)

    @cached_property
    def others(self) -> Tensor:
        """What is hidden for another reason, such as a window."""
        return self.hidden & ~self.future(self.diagonal) & ~self.padding

    def hiding(self, *masks: Tensor) -> Tensor:
        values = self.values
        for mask in masks:
            values = values.masked_fill(mask, _HIDDEN)
        return values

    def with_diagonal(self, diagonal: int | None) -> Tensor:
        return self.hiding(self.future(diagonal), self.padding, self.others)


def _on_scores(change: Callable[[_Scores], Tensor], site: Site) -> Alteration:
    def apply(op: Op) -> Any:
        steps = (-op.args[0].detach() / _STEP).round()
        if not steps.abs().max() < 8:  # Masked in a way that could not be followed.
            return op.run()
        scores = _Scores(op.args[0] + steps * _STEP, steps > 0)
        values = change(scores)
        if op.function is SAFE_SOFTMAX:
            values = values.masked_fill(values <= _HIDDEN, -math.inf)
        return op.with_argument(0, "input", values).run()

    return Alteration(_is_softmax, apply, site.numbers, _recoverable)


def _on_visible(change: Callable[[Tensor, float], Tensor], site: Site, value: float) -> Alteration:
    def apply(op: Op) -> Any:
        scores = op.args[0]
        hidden = scores <= MASKED
        changed = scores.where(hidden, change(scores.masked_fill(hidden, 0), value))
        return op.with_argument(0, "input", changed).run()

    return Alteration(_is_softmax, apply, site.numbers)


def scale(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_is_softmax):
        make = partial(_on_visible, torch.mul, site)
        if (factor := fit(experiments, make, given=1, first=1.05, lowest=0)) is not None:
            text = f"attention scores{site.where} are scaled by {factor_text(factor)}"
            yield Hypothesis(f"{text} times the reference's scale", make(factor))


def _tame_sites(experiments: Experiments) -> Iterator[Site]:
    """Under extreme scores a mask value that is too small acts like no mask at all."""
    return experiments.sites(_is_softmax) if experiments.failure.trial.precision else iter(())


def padding(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in _tame_sites(experiments):
        ignored = _on_scores(lambda s: s.hiding(s.future(s.diagonal), s.others), site)
        yield Hypothesis(f"the padding mask{site.where} is ignored", ignored)
    # Under another mask that hides keys too, padding can be told apart only as it is applied.
    for site in experiments.sites(_masks_keys) if experiments.failure.trial.precision else ():
        skipped = Alteration(_masks_keys, _unmasked, site.numbers)
        yield Hypothesis(f"the padding mask{site.where} is ignored", skipped)


def _masks_keys(op: Op) -> bool:
    """Whether it may apply one mask to all queries of (batch, head, query, key) scores."""
    scores, mask = op.argument(0, "input"), op.argument(1, "mask")
    if op.name not in ("add", "masked_fill") or not isinstance(mask, Tensor):
        return False
    return mask.ndim == 4 and mask.shape[1:3] == (1, 1) and getattr(scores, "ndim", 0) == 4


def _unmasked(op: Op) -> Any:
    if op.name == "masked_fill":
        return op.args[0] if _is_fill(op.argument(2, "value")) else op.run()
    mask = op.argument(1, "mask")
    return op.args[0] + mask.masked_fill(mask <= MASKED, 0)


def _shifted(by: int, scores: _Scores) -> Tensor:
    diagonal = scores.diagonal
    return scores.with_diagonal(None if diagonal is None else diagonal + by)


def _without_self(scores: _Scores) -> Tensor:
    """As a mask that is shifted back usually is: the first query keeps its one key."""
    values = _shifted(-1, scores)
    return values.where((values > _HIDDEN).any(-1, keepdim=True), scores.hiding(scores.hidden))


def causal(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in _tame_sites(experiments):
        mask, (queries, keys) = f"the causal mask{site.where}", site.op.args[0].shape[-2:]
        changes: list[tuple[str, Callable[[_Scores], Tensor]]] = []
        # In a cached decode the first call is square, and the later ones are not.
        if 1 < queries != keys or experiments.failure.trial.calls:
            changes += [
                (f"{mask} is anchored top left", lambda s: s.with_diagonal(0)),
                (f"{mask} is anchored bottom right", lambda s: s.with_diagonal(s.corner)),
                (f"{mask} is anchored bottom right", _bottom_right_or_first),
            ]
        back = f"{mask} is shifted by one, so a position does not see itself"
        changes += [
            (f"{mask} is absent", lambda s: s.with_diagonal(None)),
            (f"{mask} is shifted by one, so a position sees the next", partial(_shifted, 1)),
            (back, partial(_shifted, -1)),
            (back, _without_self),
            (f"{mask} is absent, and so is that of padding", lambda s: s.values),
            (f"{mask} is applied, where the reference has none", lambda s: s.with_diagonal(0)),
        ]
        for text, change in changes:
            yield Hypothesis(
                text, _on_scores(partial(_if_causal, "none" not in text, change), site)
            )


def _bottom_right_or_first(scores: _Scores) -> Tensor:
    return scores.with_diagonal(max(scores.corner, 0))


def _if_causal(wanted: bool, change: Callable[[_Scores], Tensor], scores: _Scores) -> Tensor:
    applies = (scores.diagonal is not None) == wanted
    return change(scores) if applies else scores.hiding(scores.hidden)


def _finite(value: float, way: str, scores: _Scores) -> Tensor:
    future = scores.future(scores.diagonal)
    if way == "written":
        return scores.values.masked_fill(scores.hidden, value)
    if way == "padding":
        return (scores.values + value * scores.padding).masked_fill(future, _HIDDEN)
    if way == "causal":
        return (scores.values + value * future).masked_fill(scores.padding, _HIDDEN)
    return scores.values + value * scores.hidden


def mask_value(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in experiments.sites(_is_softmax):
        hard = _on_scores(lambda s: s.hiding(s.hidden), site)
        yield Hypothesis(f"the reference's mask value{site.where} is finite, and this is not", hard)
        for way in ("added", "written", "causal", "padding"):

            def make(value: float, way: str = way, site: Site = site) -> Alteration:
                return _on_scores(partial(_finite, value, way), site)

            if (value := _find_mask_value(experiments, make)) is not None:
                exact = not experiments.closes(make(value * 1.5)) and not experiments.closes(
                    make(value / 1.5)
                )
                number = f"{value:g}" if exact else "number, and lets hidden keys through"
                yield Hypothesis(f"the mask value{site.where} is a finite {number}", make(value))


def _find_mask_value(experiments: Experiments, make: Callable[[float], Alteration]) -> float | None:
    if not experiments.failure.trial.precision:
        return next((value for value in _MASK_VALUES if experiments.closes(make(value))), None)

    # What leaks through is linear in the exponential of the value.
    def leaking(leak: float) -> Alteration:
        return make(math.log(leak) if leak > 0 else _HIDDEN)

    if leak := fit(experiments, leaking, given=0, first=math.exp(-10), lowest=0):
        options = (round(math.log(leak), digits) for digits in range(5))
        return next(
            (value for value in options if value <= -1 and experiments.closes(make(value))), None
        )
    # A large one shows in a query that has no key and, less linearly, under a probe's sharp scores.
    values = _MASK_VALUES[:5] if experiments.failure.trial.probe else _MASK_VALUES[:1]
    return next((value for value in values if experiments.closes(make(value))), None)


def _windowed(width: int, scores: _Scores) -> Tensor:
    distance = ((scores.diagonal or 0) - scores.ahead).abs()
    return scores.hiding(scores.future(scores.diagonal), scores.padding, distance >= width)


def window(experiments: Experiments) -> Iterator[Hypothesis]:
    for site in _tame_sites(experiments):
        none = _on_scores(lambda s: s.hiding(s.future(s.diagonal), s.padding), site)
        yield Hypothesis(f"the sliding window{site.where} is ignored", none)
        # A window first shows at the position that equals the narrower of the two widths.
        if (first := experiments.first_position) is not None and first > 0:
            for width in (first, first + 1):
                text = f"the sliding window{site.where} is {width} positions wide"
                yield Hypothesis(text, _on_scores(partial(_windowed, width), site))


def _capped(scores: Tensor, bend: float) -> Tensor:
    """`bend` is the cap to the power of -2, in which a mild cap is linear."""
    return torch.tanh(scores * math.sqrt(bend)) / math.sqrt(bend) if bend else scores


def soft_cap(experiments: Experiments) -> Iterator[Hypothesis]:
    def is_tanh(op: Op) -> bool:
        return op.name == "tanh"

    for site in experiments.sites(is_tanh):
        dropped = Alteration(is_tanh, lambda op: op.args[0], site.numbers)
        yield Hypothesis(f"the tanh{site.where}, as of a soft cap, is left out", dropped)
    for site in experiments.sites(_is_softmax):
        make = partial(_on_visible, _capped, site)
        if bend := fit(experiments, make, given=0, first=50**-2, lowest=0):
            yield Hypothesis(f"scores{site.where} are soft-capped at {bend**-0.5:.4g}", make(bend))
