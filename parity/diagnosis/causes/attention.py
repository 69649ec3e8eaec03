"""Causes in attention, all of which are changes to what a softmax is given.

A mask overwrites the scores that it hides. So to try another mask, the reference's masks are made
to subtract one large number instead, from which both the score and the mask can be recovered.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from parity.diagnosis.causes.experiments import Experiments, Hypotheses, Site
from parity.diagnosis.causes.fitting import factor_text, fit
from parity.judge.thresholds import MASKED
from parity.sides.torch.alterations import Alteration, Op, named

# Far above any score, and leaves a float64 score exact to 1e-10.
_STEP = 2.0**20
# Finite, so that a padded query with no key gives no NaN.
_HIDDEN = -1e30
_MASK_VALUES = [-1e4, -1e3, -100.0, -50.0, -30.0, -20.0, -10.0]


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
    """Run an operation; if it applies a mask, by subtracting `_STEP`."""
    if op.name == "add" and len(op.args) == 2 and op.floats:
        op = op.with_argument(1, "other", _as_steps(op.args[1]))
        return (op if op.in_place else op.with_argument(0, "input", _as_steps(op.args[0]))).run()
    if op.name == "baddbmm" and not op.in_place and op.kwargs.get("beta", 1):
        return op.run_on(_as_steps(op.args[0]))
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
        """The diagonal past which keys are hidden; None if attention is not causal."""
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


def _on_scores(site: Site, change: Callable[..., Tensor], *arguments: Any) -> Alteration:
    """The softmax is given `change(*arguments, scores)`."""

    def apply(op: Op) -> Any:
        steps = (-op.args[0].detach() / _STEP).round()
        if not steps.abs().max() < 8:  # Masked in a way that could not be followed.
            return op.run()
        values = change(*arguments, _Scores(op.args[0] + steps * _STEP, steps > 0))
        if op.is_safe_softmax:
            values = values.masked_fill(values <= _HIDDEN, -math.inf)
        return op.run_on(values)

    return replace(site.alter(apply), others=_recoverable)


def _on_visible(change: Callable[[Tensor, float], Tensor], value: float, op: Op) -> Any:
    hidden = op.args[0] <= MASKED
    return op.run_on(op.args[0].where(hidden, change(op.args[0].masked_fill(hidden, 0), value)))


def scale(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_is_softmax):
        make = partial(site.alter, _on_visible, torch.mul)
        if (factor := fit(experiments, make, given=1, first=1.05, lowest=0)) is not None:
            text = f"attention scores{site.where} are scaled by {factor_text(factor)}"
            yield f"{text} times the reference's scale", make(factor)


def _mask_sites(
    experiments: Experiments, matches: Callable[[Op], bool] = _is_softmax
) -> Iterator[Site]:
    """None under extreme scores, where a mask value that is too small acts like no mask at all."""
    return experiments.sites(matches) if experiments.failure.trial.precision else iter(())


def padding(experiments: Experiments) -> Hypotheses:
    for site in _mask_sites(experiments):
        ignored = _on_scores(site, lambda s: s.hiding(s.future(s.diagonal), s.others))
        yield f"the padding mask{site.where} is ignored", ignored
    # Under another mask that hides keys too, padding can be told apart only as it is applied.
    for site in _mask_sites(experiments, _masks_keys):
        yield f"the padding mask{site.where} is ignored", site.alter(_unmasked)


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


def _without_self(scores: _Scores) -> Tensor:
    """As a mask that is shifted back usually is: the first query keeps its one key."""
    values = scores.with_diagonal((scores.diagonal or 0) - 1)
    return values.where((values > _HIDDEN).any(-1, keepdim=True), scores.hiding(scores.hidden))


def _if_causal(wanted: bool, change: Callable[[_Scores], Tensor], scores: _Scores) -> Tensor:
    applies = (scores.diagonal is not None) == wanted
    return change(scores) if applies else scores.hiding(scores.hidden)


_ANCHORS: list[tuple[str, Callable[[Any], Tensor]]] = [
    ("anchored top left", lambda s: s.with_diagonal(0)),
    ("anchored bottom right", lambda s: s.with_diagonal(s.corner)),
    ("anchored bottom right", lambda s: s.with_diagonal(max(s.corner, 0))),
]
_CAUSAL_FAULTS: list[tuple[str, Callable[[Any], Tensor]]] = [
    ("absent", lambda s: s.with_diagonal(None)),
    ("shifted by one, so a position sees the next", lambda s: s.with_diagonal(s.diagonal + 1)),
    (
        "shifted by one, so a position does not see itself",
        lambda s: s.with_diagonal(s.diagonal - 1),
    ),
    ("shifted by one, so a position does not see itself", _without_self),
    ("absent, and so is that of padding", lambda s: s.values),
]


def causal(experiments: Experiments) -> Hypotheses:
    for site in _mask_sites(experiments):
        mask, (queries, keys) = f"the causal mask{site.where}", site.op.args[0].shape[-2:]
        # In a cached decode the first call is square, and the later ones are not.
        anchors = _ANCHORS if 1 < queries != keys or experiments.failure.trial.calls else []
        for text, change in anchors + _CAUSAL_FAULTS:
            yield f"{mask} is {text}", _on_scores(site, _if_causal, True, change)
        added = _on_scores(site, _if_causal, False, lambda s: s.with_diagonal(0))
        yield f"{mask} is applied, where the reference has none", added


def _finite(way: str, value: float, scores: _Scores) -> Tensor:
    future = scores.future(scores.diagonal)
    if way == "written":
        return scores.values.masked_fill(scores.hidden, value)
    if way == "padding":
        return (scores.values + value * scores.padding).masked_fill(future, _HIDDEN)
    if way == "causal":
        return (scores.values + value * future).masked_fill(scores.padding, _HIDDEN)
    return scores.values + value * scores.hidden


def mask_value(experiments: Experiments) -> Hypotheses:
    for site in experiments.sites(_is_softmax):
        hard = _on_scores(site, lambda s: s.hiding(s.hidden))
        yield f"the reference's mask value{site.where} is finite, and this is not", hard
        for way in ("added", "written", "causal", "padding"):
            make = partial(_on_scores, site, _finite, way)
            values = _mask_values(experiments, make)
            if value := next((each for each in values if experiments.closes(make(each))), None):
                vague = any(experiments.closes(make(each)) for each in (value * 1.5, value / 1.5))
                number = "number, and lets hidden keys through" if vague else f"{value:g}"
                yield f"the mask value{site.where} is a finite {number}", make(value)


def _mask_values(experiments: Experiments, make: Callable[[float], Alteration]) -> list[float]:
    """The mask values that are worth trying."""
    if not experiments.failure.trial.precision:
        return _MASK_VALUES

    # What leaks through is linear in the exponential of the value.
    def leaking(leak: float) -> Alteration:
        return make(math.log(leak) if leak > 0 else _HIDDEN)

    if leak := fit(experiments, leaking, given=0, first=math.exp(-10), lowest=0):
        return [value for digits in range(5) if (value := round(math.log(leak), digits)) <= -1]
    # A large one shows in a query that has no key and, less linearly, under a probe's sharp scores.
    return _MASK_VALUES[: 5 if experiments.failure.trial.probe else 1]


def _windowed(width: int, scores: _Scores) -> Tensor:
    distance = ((scores.diagonal or 0) - scores.ahead).abs()
    return scores.hiding(scores.future(scores.diagonal), scores.padding, distance >= width)


def _first_wrong_position(experiments: Experiments) -> int:
    for reference, candidate in experiments.differing.values():
        if candidate and len(reference.shape) > 2:
            axis = experiments.failure.layout.position_axis(reference.shape)
            error = (reference.values.cpu() - candidate.values.cpu()).abs()
            error = error.movedim(-2 if axis is None else axis, 0).flatten(1).amax(1)
            return int((error > error.max() / 100).byte().argmax())
    return 0


def window(experiments: Experiments) -> Hypotheses:
    for site in _mask_sites(experiments):
        none = _on_scores(site, lambda s: s.hiding(s.future(s.diagonal), s.padding))
        yield f"the sliding window{site.where} is ignored", none
        # A window first shows at the position that equals the narrower of the two widths.
        first = _first_wrong_position(experiments)
        for width in (first, first + 1) if first else ():
            text = f"the sliding window{site.where} is {width} positions wide"
            yield text, _on_scores(site, _windowed, width)


def _capped(scores: Tensor, bend: float) -> Tensor:
    """`bend` is 1 / cap ** 2. The effect of a high cap is linear in that, which suits `fit`."""
    return torch.tanh(scores * math.sqrt(bend)) / math.sqrt(bend) if bend else scores


def soft_cap(experiments: Experiments) -> Hypotheses:
    text = "the tanh{where}, as of a soft cap, is left out"
    yield from experiments.at_each_site(named("tanh"), {text: lambda op: op.args[0]})
    for site in experiments.sites(_is_softmax):
        make = partial(site.alter, _on_visible, _capped)
        if bend := fit(experiments, make, given=0, first=50**-2, lowest=0):
            yield f"scores{site.where} are soft-capped at {bend**-0.5:.4g}", make(bend)
