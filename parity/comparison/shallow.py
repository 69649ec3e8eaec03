"""A deep model's pair, cut down to one block of each kind, for the probes to run on.

The other blocks only add what they added in the real run, so each block that is kept sees real
activations, at its real width. The code around the blocks still runs, with its masks and positions.
A head is left out if it, and all that follows it, is the same code on both sides.
"""

from collections.abc import Hashable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from itertools import groupby, pairwise
from typing import Any

import torch
from torch import Tensor, nn

from parity.comparison.pair import Pair
from parity.comparison.reuse import ReferenceReuse
from parity.core.errors import SideError
from parity.report.base import Verdict
from parity.sides.example import Example
from parity.sides.runner import Runner
from parity.sides.torch.copying import private_copy
from parity.sides.torch.fingerprints import own_fingerprint
from parity.sides.torch.observers.blocks import BlockPass, block_names, watch_blocks
from parity.sides.torch.pairing import paired_modules
from parity.sides.torch.stand_ins import shrink_embedding, skip_block, stop_at
from parity.sides.torch.submodules import module_runner
from parity.sides.torch.weights.storage import is_matrix

# With fewer blocks than this to skip, little is saved.
_FEWEST_SKIPPED = 2


@dataclass(frozen=True)
class Shallow:
    pair: Pair
    #: By the reference's names.
    kept: list[str]
    skipped: list[str]


def shallow_pair(pair: Pair) -> Shallow | None:
    """None if the model is small or has no blocks to skip, or if the sides would then differ."""
    sides = pair.reference, pair.candidate
    if not (pair.reference.is_large and all(side.abilities.modules for side in sides)):
        return None
    with suppress(SideError):
        found = _Cut(pair).shallow()
        # The sides may pass other things from block to block, and so not take the same stand-ins.
        if found and all(row.verdict == Verdict.PASS for row in found.pair.original.rows):
            return found
    return None


class _Cut:
    def __init__(self, pair: Pair) -> None:
        self._pair = pair
        self._instances = [side.instance(fresh=True) for side in (pair.reference, pair.candidate)]
        self._modules = paired_modules(*self._instances)
        self._blocks = [n for n in block_names(self._instances[0].module) if n in self._modules[0]]
        within = tuple(f"{name}." for name in self._blocks)
        self._outside = [n for n in self._modules[0] if not f"{n}.".startswith(within)]

    def shallow(self) -> Shallow | None:
        if len(self._blocks) <= _FEWEST_SKIPPED:
            return None
        runs = self._pair.original.reference, self._pair.original.candidate
        passes = [
            watch_blocks(
                instance,
                side.request(side.grad),
                {name: modules[name] for name in self._blocks},
                {name: modules[name] for name in self._outside},
            )
            for instance, side, modules in zip(self._instances, runs, self._modules, strict=True)
        ]
        skipped = self._skipped(passes)
        if len(skipped) < _FEWEST_SKIPPED:
            return None
        added, head = self._added(passes[0], skipped), self._head(passes)
        trimmed = [self._trimmed(side, passes[side], added, head) for side in (0, 1)]
        reference, candidate = (
            module_runner(side, instance, module, trimmed[0])
            for side, instance, module in zip(
                (self._pair.reference, self._pair.candidate), self._instances, trimmed, strict=True
            )
        )
        adapt = partial(_stopping_at, f"{head}.input") if head else self._pair.adapt
        shallow = replace(
            self._pair,
            reference=_like(reference, self._pair.reference),
            candidate=_like(candidate, self._pair.candidate),
            example=adapt(self._pair.example),
            adapt=adapt,
            reuse=ReferenceReuse(),
            plan=replace(self._pair.plan, same_code=True),
            unrounded=None,
        )
        return Shallow(shallow, [name for name in self._blocks if name not in skipped], skipped)

    def _skipped(self, passes: list[BlockPass]) -> list[str]:
        kinds: set[Hashable] = set()
        skipped = []
        for name in (n for n in passes[0].order if all(n in each.blocks for each in passes)):
            calls = [each.blocks[name] for each in passes]
            kind = name.rpartition(".")[0], *(call.kind for call in calls)
            shapes = {getattr(call.given, "shape", None) for call in calls}
            if kind in kinds and len(shapes) == 1 and all(call.outline for call in calls):
                skipped.append(name)
            kinds.add(kind)
        return skipped

    def _added(self, seen: BlockPass, skipped: list[str]) -> dict[str, Tensor | None]:
        """By block, what it is to add. The last of a chain of skipped blocks adds all of theirs."""
        starts, calls = {name: name for name in skipped}, seen.blocks
        for before, name in pairwise(n for n in seen.order if n in self._blocks):
            made, given = (
                getattr(calls.get(n), f, None) for n, f in ((before, "made"), (name, "given"))
            )
            if before in starts and name in starts and torch.equal(made, given):  # type: ignore[arg-type]
                starts[name] = starts[before]
        added: dict[str, Tensor | None] = dict.fromkeys(skipped)
        # Other code around the blocks may drop the padding, so that rows no longer line up.
        by_row = all(self._is_same(n) for n in self._around(skipped))
        for start, chain in groupby(skipped, starts.__getitem__):
            first, last = calls[start].given, calls[end := list(chain)[-1]].made
            assert first is not None and last is not None
            values = (last - first).nan_to_num(0, 0, 0)
            added[end] = values if by_row else values.reshape(-1, values.shape[-1]).median(0).values
        return added

    def _around(self, names: list[str]) -> list[str]:
        return [
            n for n in self._outside if not n or any(each.startswith(f"{n}.") for each in names)
        ]

    def _is_same(self, name: str) -> bool:
        patched = any(instance.patches for instance in self._instances)
        first, second = (own_fingerprint(modules[name]) for modules in self._modules)
        return first == second and not patched

    def _head(self, passes: list[BlockPass]) -> str | None:
        """The first linear layer after the last block that outweighs a block."""
        order, modules = passes[0].order, self._modules[0]
        if self._pair.costly or "forward" in vars(modules[""]) or order != passes[1].order:
            return None
        last = max(at for at, name in enumerate(order) if name in self._blocks)
        size = sum(weight.numel() for weight in modules[order[last]].parameters())
        for at, name in enumerate(order[last + 1 :], last + 1):
            layer = modules[name]
            if type(layer) is nn.Linear and layer.weight.numel() > size and name not in order[:at]:
                rest = [*order[at:], *self._around([name])]
                return name if all(map(self._is_same, rest)) else None
        return None

    def _trimmed(
        self, side: int, seen: BlockPass, added: Mapping[str, Tensor | None], head: str | None
    ) -> nn.Module:
        whole = self._instances[side].module
        model = private_copy(whole, lambda _, tensor: tensor)
        twins = dict(zip(map(id, whole.modules()), model.modules(), strict=True))
        modules = {name: twins[id(module)] for name, module in self._modules[side].items()}
        for name, values in added.items():
            skip_block(modules[name], seen.blocks[name].outline[0], values)  # type: ignore[index]
        if head:
            stop_at(model, modules[head], f"{head}.input")
            ids = [
                t.flatten().cpu()
                for t in self._pair.example.tensors().values()
                if t.dtype == torch.int64
            ]
            for name in self._outside if ids else ():
                table = modules[name]
                if type(table) is nn.Embedding and is_matrix(table.weight) and self._is_same(name):
                    shrink_embedding(table, torch.cat(ids))
        return model


def _like(runner: Runner, whole: Runner) -> Runner:
    return replace(runner, implementation=whole.implementation, passes=0)


def _only(output: str, returned: Any) -> Any:
    return {output: returned[output]}


def _stopping_at(output: str, example: Example) -> Example:
    """The head's input has the padding and the axes of the head's own output."""
    inputs = example.tensors()
    real = [t for name, t in example.real.items() if name not in inputs and t.shape[-1:] == (1,)]
    axes = [(*words[:-1], "feature") for words in example.axes.values() if "vocabulary" in words]
    return replace(
        example,
        select=partial(_only, output),
        real={**example.real, **dict(zip([output], real, strict=False))},
        axes={**example.axes, **dict(zip([output], axes, strict=False))},
        upstream={},
    )
