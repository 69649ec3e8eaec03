"""The tokens that a sampler can give, found by deciding its one random choice for it."""

from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from parity.core.errors import SideError
from parity.sides.example import Example
from parity.sides.request import Request, call_once
from parity.sides.runner import Runner
from parity.sides.torch.internals import DispatchMode

# Where the choice is among sorted tokens, each costs a pass. As many as the draws then cost.
_MOST_PASSES = 2048


class _Decided(DispatchMode):
    """Makes a `multinomial`, or an `argmax` after random numbers, take its nth possible index."""

    def __init__(self, nth: int) -> None:
        super().__init__()
        self._nth, self._after_random = nth, False
        #: For each such choice, the indices that were possible in each row, and those taken.
        self.choices: list[tuple[Tensor, Tensor]] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.overloadpacket.__name__
        self._after_random |= torch.Tag.nondeterministic_seeded in func.tags
        if not (name == "multinomial" or (name == "argmax" and self._after_random)):
            return result
        scores = args[0].reshape(-1, args[0].shape[-1])
        if len(scores) != result.numel():
            return result
        # Probabilities over exponential noise, or logits plus Gumbel noise.
        possible = scores > (0 if bool(scores.min() >= 0) else -torch.inf)
        nth = self._nth % possible.sum(-1, keepdim=True).clamp(min=1)
        taken = (possible.cumsum(-1) <= nth).sum(-1).clamp(max=scores.shape[-1] - 1)
        self.choices.append((possible.cpu(), taken.cpu()))
        return taken.view(result.shape)


def support_of(
    side: Runner, request: Request, draws: Mapping[str, Tensor]
) -> dict[str, list[set[int]]] | None:
    """For each row of each output in `draws`. None if it chooses otherwise, or more than once."""

    def run(nth: int) -> tuple[dict[str, Tensor], list[tuple[Tensor, Tensor]]]:
        decided = _Decided(nth)

        def call(module: Any, inputs: Example) -> Any:
            with decided.active():
                return call_once(module, inputs)

        outputs = side.run(replace(request, call=call)).outputs
        return {name: outputs[name].flatten().cpu() for name in draws}, decided.choices

    with suppress(SideError):
        runs = [run(nth) for nth in (0, 1, -1)] if side.abilities.modules else []
        if not runs or any(len(choices) != 1 for _, choices in runs):
            return None
        possible = runs[0][1][0][0]
        if all(
            t.tolist() == each[0][1].tolist() for outputs, each in runs for t in outputs.values()
        ):
            own = [set(row.nonzero().flatten().tolist()) for row in possible]
            found = dict.fromkeys(draws, own)
        elif (most := int(possible.sum(-1).max())) <= _MOST_PASSES:
            every = [run(nth)[0] for nth in range(most)]
            stacked = {name: torch.stack([each[name] for each in every], 1) for name in draws}
            found = {name: [set(row) for row in t.tolist()] for name, t in stacked.items()}
        else:
            return None
        # Anything else that is random, such as a speculative token's acceptance, shows here.
        rows = (zip(found[name], t.T.tolist(), strict=True) for name, t in draws.items())
        return found if all(own >= set(seen) for each in rows for own, seen in each) else None
    return None
