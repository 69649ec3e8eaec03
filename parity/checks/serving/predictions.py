"""Lines a server's log-probabilities up with the reference's, and has them judged.

The reference is given the tokens that the server generated. So a near tie that falls the other way
changes nothing after it.
"""

import inspect
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from parity.comparison.pair import Pair
from parity.comparison.pictures import with_details
from parity.comparison.trial import Trial
from parity.judge.budget import judge_budget
from parity.judge.sample import Sample
from parity.report.diagnosis import Prediction, TokenAgreement
from parity.report.tensors import TensorRow
from parity.sides.example import Example
from parity.sides.request import Request
from parity.sides.result import Key, Result
from parity.sides.runner import Abilities, Runner
from parity.sides.server.replies import Completion

NAME = "log-probabilities"
_AXES = ("position", "token")
# The unlisted tokens get at least this probability: float32 cannot resolve a smaller remainder.
_LEAST_REST = 1e-6
_SHOWN, _TOP = 64, 5


@dataclass(kw_only=True, eq=False)
class _Answered(Runner):
    """The server, once it has answered."""

    values: Tensor

    @property
    def abilities(self) -> Abilities:
        return Abilities(gradients=False, float64=False, new_inputs=False, new_weights=False)

    def _run(self, request: Request) -> Result:
        return Result({Key("output", NAME): self.values})


def _padded(rows: Sequence[Sequence[float]], fill: float) -> Tensor:
    width = max(map(len, rows))
    return torch.tensor([[*row, *[fill] * (width - len(row))] for row in rows])


class Predictions:
    def __init__(self, pair: Pair, completions: Sequence[Completion]) -> None:
        self._pair = pair
        rows: list[list[int]] = []
        self._places: list[tuple[int, int]] = []
        tops: list[list[tuple[int, float]]] = []
        for each in sorted(completions, key=lambda each: -len(each.tokens)):
            read = each.tokens[: max(each.predictions, default=0) + 1]
            row = next((at for at, row in enumerate(rows) if row[: len(read)] == read), len(rows))
            rows += [read] if row == len(rows) else []
            self._places += [(row, position) for position in each.predictions]
            tops += [sorted(top.items(), key=lambda t: -t[1]) for top in each.predictions.values()]
        # Padding on the right is invisible to a causal model.
        self._ids = _padded(rows, 0)
        self._tokens = _padded([[token for token, _ in top] for top in tops], 0)
        self._values = _padded([[value for _, value in top] for top in tops], 0.0)
        self._real = _padded([[True] * len(top) for top in tops], False)

    def _all(self, module: Any, inputs: Example) -> Tensor:
        """The reference's log-probabilities at each place."""
        ids, takes = inputs.args[0], inspect.signature(module.forward).parameters
        rows, positions = torch.tensor(self._places, device=ids.device).unbind(1)
        kept: dict[str, Any] = {}
        if "logits_to_keep" in takes:  # A long prompt's logits would take gigabytes.
            kept["logits_to_keep"], positions = positions.unique(return_inverse=True)
        logits: Tensor = module(ids, **kept).logits[rows, positions]
        return logits.float().log_softmax(-1)

    def _listed(self, module: Any, inputs: Example) -> dict[str, Tensor]:
        everything = self._all(module, inputs)
        return {NAME: everything.gather(-1, self._tokens.to(everything.device))}

    @property
    def values(self) -> Tensor:
        """The server's, by place and listed token; 0 where it listed fewer."""
        return self._values.double()

    def oracle(self, change: Callable[[Any], None] = lambda module: None) -> Tensor:
        """The oracle's in the same form, from a new copy of it that `change` may alter."""

        def call(module: Any, inputs: Example) -> dict[str, Tensor]:
            change(module)
            return self._listed(module, inputs)

        side = self._pair.reference
        dtype = torch.float32 if side.dtype.itemsize <= 2 else torch.float64
        result = side.run(Request(example=self._example, dtype=dtype, call=call, fresh=True))
        return result.outputs[NAME].cpu().double().where(self._real, 0)

    @cached_property
    def _example(self) -> Example:
        return Example(args=(self._ids,), real={NAME: self._real}, axes={NAME: _AXES})

    @cached_property
    def _reference(self) -> Tensor:
        result = self._pair.reference.run(Request(example=self._example, call=self._all))
        return result.outputs["output"].cpu().double()

    @cached_property
    def _agreement(self) -> tuple[Tensor, Tensor]:
        """At each place: KL over the listed tokens and the rest as one, and if top tokens agree."""
        sides = self._reference.gather(-1, self._tokens), self.values
        listed = [side.exp().where(self._real, 0) for side in sides]
        p, q = (torch.cat([s, (1 - s.sum(-1, True)).clamp(min=_LEAST_REST)], -1) for s in listed)
        divergence = (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(-1).clamp(min=0)
        # In 16 bits the reference has exact ties.
        return divergence, sides[0][:, 0] == self._reference.amax(-1)

    def judge(self, probe: str | None) -> TensorRow:
        pair = self._pair
        if budget := pair.rule.budget:
            sample = Sample(
                name=NAME,
                kind="output",
                reference=self._reference.gather(-1, self._tokens).float(),
                candidate=self._values,
                real=self._real,
                axes=_AXES,
            )
            row = judge_budget(sample, budget, predictions=self._agreement)
            assert row is not None
            return row.model_copy(update={"probe": probe})
        answered = _Answered(**pair.candidate.common_fields(), values=self._values)
        calls = {"reference": self._listed}
        trial = Trial(example=self._example, probe=probe, calls=calls, gradients=False)
        return with_details(replace(pair, candidate=answered).compare(trial, anew=True), 1)[0]

    def summary(self, spell: Callable[[int], str]) -> TokenAgreement:
        divergence, agrees = self._agreement
        worst = int(divergence.nan_to_num(math.inf).argmax())
        row, position = self._places[worst]
        # Each position once, with the worst one's own answer.
        by_position = {p: at for at, (r, p) in enumerate(self._places) if r == row} | {
            position: worst
        }
        shown = sorted(sorted(by_position, key=lambda each: abs(each - position))[:_SHOWN])

        def top(tokens: Tensor, values: Tensor) -> list[tuple[str, float]]:
            pairs = zip(tokens[:_TOP].tolist(), values[:_TOP].exp().tolist(), strict=True)
            return [(spell(token), float(f"{chance:.4g}")) for token, chance in pairs]

        def prediction(position: int) -> Prediction:
            at = by_position[position]
            best, real = self._reference[at].topk(_TOP), self._real[at]
            return Prediction(
                token=spell(int(self._ids[row, position])),
                kl=float(divergence[at]),
                reference=top(best.indices, best.values),
                candidate=top(self._tokens[at][real], self._values[at][real]),
            )

        text = list(map(prediction, shown))
        return TokenAgreement(
            positions=len(self._places),
            top_token_differs=int((~agrees).sum()),
            mean_kl=float(divergence.mean()),
            max_kl=float(divergence[worst]),
            kl=[each.kl for each in text],
            text=text,
        )
