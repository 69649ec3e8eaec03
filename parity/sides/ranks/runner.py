"""The runner for a side of several ranks: it asks them all, and assembles what they hold.

Every rank gets the whole inputs. Ranks that split a batch between them would then agree with no
reduction at all, so each such group gets only its own rows of the upstream gradient.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from parity.core.errors import Crash, Refusal, SideError
from parity.judge.statistics import distance
from parity.sides.example import Example
from parity.sides.ranks.group import Group, Lost
from parity.sides.ranks.rank import Share
from parity.sides.request import Request, Weights
from parity.sides.result import Result
from parity.sides.runner import Abilities, Runner
from parity.sides.shards import Shard, assembled
from parity.sides.torch.optimizer import Steps
from parity.sides.torch.weights.mapping import WeightMap
from parity.spec.optimizer import OptimizerSettings

# A rank depends on another's data if its results change by this share of the largest change.
# Other data changes a result by about its own size, and another order of summing by a rounding.
_FOLLOWS = 0.05


@dataclass(kw_only=True, eq=False)
class RanksRunner(Runner):
    group: Group
    #: From the plain module, something that each rank can call to get its own, and the side's
    #: function or module.
    sendable: Callable[[nn.Module], Callable[[], tuple[nn.Module, Any]]]
    #: False for a finished module.
    rebuilds: bool
    example: Example

    @property
    def abilities(self) -> Abilities:
        able = self.rebuilds
        return Abilities(
            gradients=True, float64=able, new_weights=able, rebuilds=able, inner_values=True
        )

    @cached_property
    def weight_map(self) -> WeightMap:
        names = self._ask("build", "differing_weights")
        return WeightMap(differing=tuple(dict.fromkeys(name for own in names for name in own)))

    def close(self) -> None:
        self.group.close()

    def forget(self) -> None:
        self._ask("build", "forget")

    def _ask(self, stage: str, method: str, *arguments: Any) -> list[Any]:
        if not self.group.is_open and method != "open":
            kept = "role", "name", "implementation", "dtype", "seed", "train", "full_precision"
            fields = {name: getattr(self, name) for name in kept}
            self._ask("build", "open", self.sendable(self.plain), fields)
            self.group.is_open = True
        with self.running(stage):
            try:
                return self.group.ask(method, *arguments)
            except Lost as error:
                raise Crash(self.role, stage, Refusal(str(error))) from None

    def _answers(
        self, request: Request, shares: Sequence[Share] = (), altered: int | None = None
    ) -> list[Result]:
        host = torch.device("cpu")
        weights = {name: tensor.detach().cpu() for name, tensor in request.weights.items()}
        sent = replace(request, example=request.example.to(host), weights=weights)
        mode = {"train": self.train, "full_precision": self.full_precision}
        stage = "backward" if request.backward else "forward"
        stage = f"float64 {stage}" if request.dtype == torch.float64 else stage
        return self._ask(stage, "run", sent, mode, shares or [Share()] * self.group.size, altered)

    def _run(self, request: Request) -> Result:
        if request.weights and not self.rebuilds:
            raise self.cannot("take other weights")
        if request.example.second_order:
            raise self.cannot("be differentiated twice")
        split = request.backward and not request.inner_values
        groups = self.data_groups if split else [list(range(self.group.size))]
        by_rank = {rank: Share(at, len(groups)) for at, own in enumerate(groups) for rank in own}
        answers = self._answers(request, [by_rank[rank] for rank in sorted(by_rank)])
        with self.running("forward"):
            return _assemble(answers, groups, self.device)

    @cached_property
    def data_groups(self) -> list[list[int]]:
        """The sets of ranks that work on one batch together: other data for one of them changes
        the results of those ranks alone."""
        request, everyone = Request(example=self.example), list(range(self.group.size))
        before, groups = self._answers(request), list[set[int]]()
        try:
            for rank in everyone if everyone[1:] else ():
                after = self._answers(request, altered=rank)
                moves = [_movement(*both) for both in zip(before, after, strict=True)]
                if moved := {r for r in everyone if moves[r] > _FOLLOWS * max(moves)}:
                    joined = moved.union({rank}, *(g for g in groups if g & {rank, *moved}))
                    groups = [*(group for group in groups if not group & joined), joined]
        except SideError:  # The side refuses different data on its ranks.
            return [everyone]
        return sorted(map(sorted, groups)) if sum(map(len, groups)) == len(everyone) else [everyone]

    def notes(self) -> list[str]:
        if len(groups := vars(self).get("data_groups", ())) < 2:
            return [f"Its {self.group.size} ranks work on one batch together."] if groups else []
        return [
            f"Its ranks are data-parallel, in the groups {groups}. Each got its own rows of the "
            "upstream gradient, and every rank's gradients must be their mean."
        ]

    def optimizer_steps(self, settings: OptimizerSettings, dtype: torch.dtype) -> Steps:
        if not self.rebuilds:
            raise self.cannot("be trained without changing it; pass a function and ranks")
        number = self._ask("training", "new_optimizer", settings, dtype)[0]

        def step(gradients: Weights) -> Result:
            given = {name: gradient.cpu() for name, gradient in gradients.items()}
            return _assemble(self._ask("training", "step", number, given), [], self.device)

        return step


def _movement(before: Result, after: Result) -> float:
    pairs = ((shards, after.shards.get(key)) for key, shards in before.shards.items())
    values = [(_values(a[0]), _values(b[0])) for a, b in pairs if a and b]
    gaps = (
        distance(a.nan_to_num(0, 0, 0), b.nan_to_num(0, 0, 0)).rms if a.shape == b.shape else 1.0
        for a, b in values
    )
    return max(gaps, default=0.0)


def _assemble(every: Sequence[Result], groups: list[list[int]], device: torch.device) -> Result:
    result = replace(
        every[0],
        tensors={},
        shards={},
        inner_values=_inner_values(every),
        changed_inputs=sorted({name for each in every for name in each.changed_inputs}),
        has_unmapped_gradients=any(each.has_unmapped_gradients for each in every),
        has_extra_trainable_weights=any(each.has_extra_trainable_weights for each in every),
        has_derived_weights=any(each.has_derived_weights for each in every),
    )
    for key in dict.fromkeys(key for each in every for key in each.shards):
        shards = [_on(shard, device) for each in every for shard in each.shards.get(key, ())]
        if len(shapes := {tuple(_values(shard).shape) for shard in shards}) > 1:
            raise Refusal(f"the ranks give {key.name} in the shapes {sorted(shapes)}; gather it")
        if not shards:
            result.tensors[key] = None
        elif found := assembled(_averaged(shards, groups) if key.kind == "input_grad" else shards):
            result.tensors[key], result.shards[key] = found
        elif any(each.shards.get(key) == [] for each in every):
            result.tensors[key] = None  # A rank that holds part of it gave no gradient.
        else:
            result.has_unmapped_gradients = True
    return result


def _values(shard: Shard) -> Tensor:
    assert shard.values is not None
    return shard.values


def _on(shard: Shard, device: torch.device) -> Shard:
    held = None if shard.held is None else shard.held.to(device)
    return Shard(shard.rank, _values(shard).to(device), held)


def _averaged(shards: list[Shard], groups: list[list[int]]) -> list[Shard]:
    """An input's gradient is not reduced: each group has that of its own rows."""
    own = [found for group in groups if (found := [s for s in shards if s.rank in group])]
    if len(own) < 2:
        return shards
    return [
        Shard(shard.rank, torch.stack([_values(each[at % len(each)]) for each in own]).mean(0))
        for group in own
        for at, shard in enumerate(group)
    ]


def _inner_values(results: Sequence[Result]) -> dict[str, Tensor]:
    """Pairing finds shards of the last axis by itself, but not those of a batch or a sequence."""
    found: dict[str, Tensor] = {}
    for name in dict.fromkeys(name for result in results for name in result.inner_values):
        parts = {n: r.inner_values[name] for n, r in enumerate(results) if name in r.inner_values}
        found |= {f"{name} on rank {rank}": part for rank, part in parts.items()}
        if len(shapes := {part.shape for part in parts.values()}) == 1:
            axes = range(len(shapes.pop()) - 1)
            found |= {f"{name}, axis {at}": torch.cat([*parts.values()], at) for at in axes}
    return found
